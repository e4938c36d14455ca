#!/usr/bin/env bash
# Shapes the link between two hosts, and checks that mtdist-bench reads its rate within 15%.
# Usage: benchmarks/link_bandwidth.sh
set -euo pipefail
# shellcheck source=scripts/usage.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/usage.sh"

(($# == 0)) || refuse_arguments
# shellcheck source=benchmarks/two_hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/two_hosts.sh"

bench() {
    ip netns exec "node$1" mtdist-bench --cpu --json -b "$2" -e "$2" -n 5 \
        --distributed-init-method "tcp://$MTDIST_NODE0_ADDRESS:29500" \
        --distributed-world-size 2 --distributed-rank "$1" --rendezvous-timeout 60
}

judge='
import json, sys
rate, report = int(sys.argv[1]), json.load(sys.stdin)
swept, at_start = (8000 * report[key] for key in ("avg_busbw", "busbw_gb_per_second"))
print(f"{rate} Mbit/s link: mtdist-bench reads {swept:.1f} ({swept / rate:.0%}), "
      f"the start-up check {at_start:.1f} ({at_start / rate:.0%})")
sys.exit(abs(swept / rate - 1) > 0.15)
'

status=0
for link in "100 8M" "1000 32M"; do
    read -r megabits size <<<"$link"
    for rank in 0 1; do
        tc -n "node$rank" qdisc replace dev "cable$rank" root \
            tbf rate "${megabits}mbit" burst 256kb latency 50ms
    done
    bench 1 "$size" >/dev/null 2>&1 &
    bench 0 "$size" | python -c "$judge" "$megabits" || status=1
    wait $!
done
exit $status
