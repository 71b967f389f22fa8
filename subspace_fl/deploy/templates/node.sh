#!/usr/bin/env bash
# Starts this node, with the settings and the policy in node.toml. Ctrl-C stops it.
exec subspace-fl node "$(dirname "$0")" "$@"
