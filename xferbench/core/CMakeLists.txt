cmake_minimum_required(VERSION 3.18)
project(xferbench_core C)

option(XFERBENCH_WERROR "Treat compiler warnings as errors" OFF)

string(TOLOWER "$ENV{XFERBENCH_BUILD_MODE}" requested_mode)
if(NOT requested_mode MATCHES "^(|release|debugoptimized|debug)$")
  message(FATAL_ERROR "XFERBENCH_BUILD_MODE is '$ENV{XFERBENCH_BUILD_MODE}'; use release, debugoptimized or debug")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O3 -DNDEBUG")
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g")
set(CMAKE_C_FLAGS_DEBUG "-O0 -g3")

get_filename_component(root "${CMAKE_CURRENT_SOURCE_DIR}/../.." ABSOLUTE)
set(commit "$ENV{XFERBENCH_COMMIT}")
if(NOT commit AND EXISTS "${root}/.git")
  execute_process(COMMAND git rev-parse --short=12 HEAD WORKING_DIRECTORY "${root}"
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

# glibc 2.34 moved dlsym from libdl to libc, under a new symbol version. Linking against a stand-in for libdl records
# the need for it without a version, so that a core built on a new system also loads on glibc 2.28.
file(GENERATE OUTPUT dl.c CONTENT "void *dlsym(void) { return 0; }\n")
add_library(unversioned_dl SHARED "${CMAKE_CURRENT_BINARY_DIR}/dl.c")
set_target_properties(unversioned_dl PROPERTIES OUTPUT_NAME dl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY link-only)
set(CMAKE_SKIP_RPATH ON)

file(GLOB sources CONFIGURE_DEPENDS "*.c" "${root}/backends/*.c")
add_library(xferbench SHARED ${sources})
set_target_properties(xferbench PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(xferbench PRIVATE .)
target_link_libraries(xferbench PRIVATE unversioned_dl)
target_compile_definitions(xferbench PRIVATE _GNU_SOURCE)
set_source_files_properties(build.c PROPERTIES COMPILE_DEFINITIONS "XB_COMMIT=\"${commit}\"")
target_compile_options(xferbench PRIVATE -Wall -Wextra -Wshadow -fno-plt -fno-semantic-interposition
                       $<$<BOOL:${XFERBENCH_WERROR}>:-Werror>)
install(TARGETS xferbench LIBRARY DESTINATION xferbench/core)
