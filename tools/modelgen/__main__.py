"""Write the demo's model: `python tools/modelgen OUT.tflite`."""

import argparse
import sys
from pathlib import Path

# Run as a folder, this package is not on the path under its own name.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from modelgen import mobilenet_v2

parser = argparse.ArgumentParser("modelgen", description="Write a MobileNetV2-shaped model.")
parser.add_argument("output", type=Path, metavar="OUT.tflite")
output = parser.parse_args().output
output.parent.mkdir(parents=True, exist_ok=True)
output.write_bytes(mobilenet_v2())
print(f"Wrote {output}: MobileNetV2's layers with seeded random weights, for timing only.")
