#!/usr/bin/env bash
# Cross-compiles the kernels for 64-bit Arm, and runs their tests under qemu-user.
# It needs Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
python=$1 root=$PWD/build/neon
shift
if [ ! -e "$root/.ready" ]; then
  # Package lists of its own, so that the system's apt need not know the architecture.
  mkdir -p "$root/apt/partial"
  apt=(-o Dir::State::lists="$root/apt" -o Dir::Cache="$root/apt" -o APT::Architectures::=arm64)
  apt-get "${apt[@]}" update
  version=$(apt-cache "${apt[@]}" show python3:arm64 | sed -n 's/^Version: \([0-9]*\.[0-9]*\).*/\1/p' | head -1)
  packages=(python"$version"-minimal libpython"$version"-{minimal,stdlib,dev} libc6 libstdc++6
            libgcc-s1 zlib1g libexpat1 libffi8 libssl3 libbz2-1.0 liblzma5)
  (cd "$root" && apt-get "${apt[@]}" download "${packages[@]/%/:arm64}" &&
    for each in *.deb; do dpkg -x "$each" .; done)
  "$python" -m pip install --quiet --target "$root/site" --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
    hypothesis "ml_dtypes<0.7" nanobind numpy pytest rich
  echo "$version" > "$root/.ready"
fi
version=$(cat "$root/.ready")
cat > "$root/python" <<END
#!/bin/sh
PYTHONHOME=$root/usr exec qemu-aarch64 -L "$root" "$root/usr/bin/python$version" "\$@"
END
chmod +x "$root/python"
cmake -S . -B "$root/cmake" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CXX_FLAGS="-isystem $root/usr/include" -DPython_EXECUTABLE="$root/python" \
  -DPython_INCLUDE_DIR="$root/usr/include/python$version" -Dnanobind_DIR="$root/site/nanobind/cmake"
cmake --build "$root/cmake" --parallel "$(nproc)"
cp -r src/octavo "$root/site"
cmake --install "$root/cmake" --prefix "$root/site"
PYTHONPATH=$root/site "$root/python" -m pytest -q -p no:cacheprovider tests/cpu "$@"
