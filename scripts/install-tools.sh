#!/bin/sh
# Installs into .tools the programs that the deployment tests run, except those that are already on PATH.
set -eu
cd "$(dirname "$0")/.."
prefix=$PWD/.tools
status=0

have() {
    [ -x "$prefix/bin/$1" ] || command -v "$1" >/dev/null
}

missing=
have helm || missing="$missing kubernetes-helm"
have kube-apiserver || missing="$missing kubernetes-server"
have etcd || missing="$missing etcd"
have prometheus || missing="$missing prometheus"
have docker-compose || missing="$missing docker-compose"

if [ -n "$missing" ] && ! command -v micromamba >/dev/null; then
    echo "Not installed:$missing. They come from conda-forge by micromamba, which is not on PATH." >&2
    echo "Install micromamba, or put those programs on PATH. Until then, the tests that need them skip." >&2
    status=1
elif [ -n "$missing" ]; then
    [ -d "$prefix/conda-meta" ] && action=install || action=create
    # shellcheck disable=SC2086 # One argument for each package.
    micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge $missing
    echo "Installed in .tools:$missing"
fi

# conda-forge's prometheus leaves promtool out, so it is unpacked from the system's package. That needs no root.
if ! have promtool && command -v apt-get >/dev/null; then
    download=$(mktemp -d)
    trap 'rm -rf "$download"' EXIT
    apt-cache show promtool 2>/dev/null | grep -q '^Filename:' && package=promtool || package=prometheus
    if (cd "$download" && apt-get -qq download "$package" && dpkg-deb --extract ./*.deb .); then
        # micromamba refuses a folder that exists unless it holds conda-meta.
        mkdir -p "$prefix/bin" "$prefix/conda-meta"
        touch "$prefix/conda-meta/history"
        cp "$download/usr/bin/promtool" "$prefix/bin"
        echo "Installed in .tools: promtool"
    fi
fi
if ! have promtool; then
    echo "Not installed: promtool. Run apt-get update, or put it on PATH from a Prometheus release." >&2
    status=1
fi
exit $status
