# What the scripts in this folder share. Each can be run on its own, on a new Debian machine with micromamba.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
# With AMP_CI, a test that skips itself fails, unless it lacks hardware.
export AMP_CI=1 AMP_TEST_NETWORK=1

debian_packages() {
    if dpkg -s "$@" >/dev/null 2>&1; then return; fi
    local as_root=(); [[ $EUID -eq 0 ]] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

pip() { "$tools/venv/bin/pip" "$@" -q; }

# Takes paths below tests/, and then pytest's options.
pytest() { (cd "$root/tests" && "$tools/venv/bin/pytest" -q -p no:cacheprovider "$@"); }

# A new environment with amp's wheel, pytest, and the packages that are named.
install_wheel() {
    python3 -m venv "$tools/venv"
    pip wheel --no-deps -w "$tools/wheel" "$root"
    pip install "$(echo "$tools"/wheel/*.whl)${EXTRAS:-}" pytest "$@"
}
