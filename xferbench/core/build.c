/* How this library was really compiled, read from the compiler rather than from a setting. */
#include "xferbench.h"

XB_EXPORT const char *xb_build_mode(void)
{
#if !defined(__OPTIMIZE__)
    return "debug";
#elif !defined(NDEBUG)
    return "debugoptimized";
#else
    return "release";
#endif
}

XB_EXPORT const char *xb_build_compiler(void)
{
#ifdef __clang__
    return "clang " __clang_version__;
#else
    return "gcc " __VERSION__;
#endif
}

XB_EXPORT const char *xb_build_commit(void)
{
    return XB_COMMIT;
}
