#!/bin/sh
# install.sh PREFIX: installs xferbench from the folder that holds this script into a virtual environment at PREFIX.
# container/offline.py fills that folder. PYTHON names the interpreter, if it is not on the PATH.
set -eu

refuse() {
    printf 'error: %s\n' "$*" >&2
    exit 2
}

case $#:${1-} in
    1:[!-]*) prefix=$1 ;;
    *) refuse "give the place to install to, as in: sh $0 /opt/xferbench" ;;
esac
folder=$(dirname "$0")
[ -f "$folder/python-version" ] || refuse "run the copy of this script in a folder that container/offline.py has filled"
read -r version < "$folder/python-version"

python=${PYTHON:-$(command -v "python$version" || echo python3)}
case $("$python" --version 2>&1) in
    "Python $version."*) ;;
    *) refuse "this folder is for Python $version; install it, set PYTHON to its path, or fill a folder with this node's Python" ;;
esac
# A virtual environment keeps the interpreter that it was made with.
if [ -e "$prefix/bin/python" ] && ! grep -qs "^version = $version\." "$prefix/pyvenv.cfg"; then
    refuse "$prefix holds another Python; remove it, or install elsewhere"
fi

"$python" -m venv --without-pip "$prefix"
for pip in "$folder"/wheels/pip-*.whl; do break; done
# --no-deps, as a slim folder lacks some of them. --force-reinstall, as two builds may have the same version.
"$prefix/bin/python" -I "$pip/pip" --isolated install --quiet --no-index --no-deps --force-reinstall \
    --find-links "$folder/wheels" --requirement "$folder/requirements.txt" "$pip" "$folder"/xferbench-*.whl
"$prefix/bin/xferbench" --version
echo "installed as $prefix/bin/xferbench"
