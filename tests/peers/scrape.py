"""Print what Prometheus' own parser finds at a URL: each sample's type, labels and value by name."""

import json
import sys
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families


def main(url: str) -> None:
    with urlopen(url, timeout=30) as answer:
        families = list(text_string_to_metric_families(answer.read().decode()))
    samples = {s.name: {"type": f.type, "labels": s.labels, "value": s.value} for f in families for s in f.samples}
    print(json.dumps(samples))


if __name__ == "__main__":
    main(sys.argv[1])
