#!/usr/bin/env bash
# What a robot's computer has: openpi's client, and pyarrow to play a recording to it. Tests start them.
#   robot.sh install | env
source "$(dirname "$0")/lib.sh"

VENV=$TESTBED_TOOLS/robot

# The client imports typing_extensions without asking for it.
cmd_install() { pip_install "$VENV" 'openpi-client==0.1.2' 'pyarrow<22' typing_extensions; }

cmd_env() { exports TESTBED_ROBOT_PYTHON="$VENV/bin/python"; }

dispatch "$@"
