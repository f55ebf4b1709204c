#!/bin/sh
# Rewrites versions.txt from pyproject.toml. Arguments go to `uv pip compile`, such as --upgrade.
set -eu
cd "$(dirname "$0")"
extras=$(python3 -c "import tomllib
names = tomllib.load(open('../pyproject.toml', 'rb'))['project']['optional-dependencies']
print(*(f'--extra={name}' for name in names if name not in ('dev', 'bench')))")
pins=$(echo hatchling | uv pip compile ../pyproject.toml - $extras --output-file versions.txt \
    --universal --python-version 3.11 --no-header --no-annotate "$@")
# Whichever build of torch is chosen names its own CUDA libraries.
{
    echo "# The versions that the image installs. \`make lock\` rewrites this file."
    echo "$pins" | grep -Ev '^(nvidia-|cuda-|triton==)'
} > versions.txt
