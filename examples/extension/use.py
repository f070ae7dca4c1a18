"""Call the extension from Python.

c++ -std=c++17 -O2 -shared -fPIC -fvisibility=hidden imaging.cpp -o libimaging.so \\
    $(packcall config --cflags --ldflags)
python use.py libimaging.so
"""

import sys

import numpy as np

import packcall

imaging = packcall.load_module(sys.argv[1])
print("clamped:", imaging["clamp"](300, 0, 255))

image = np.arange(256, dtype="uint8").reshape(16, 16)
imaging["threshold"](image, 192)
counts = packcall.get_global_func("imaging.histogram")(image).numpy()
print("black:", counts[0], "white:", counts[255])

print(imaging["describe_all"](lambda each: f"{each.shape} of {each.dtype}", [image, counts]))

try:
    imaging["threshold"](image.astype("float32"), 192)
except TypeError as error:
    print("refused:", error)
