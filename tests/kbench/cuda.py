"""A stand-in for NVIDIA's libcuda.so.1, with the few functions that kbench calls."""

import subprocess

SOURCE = """
#include <cstdio>
#include <cstdlib>
#include <cstring>
struct Card { const char *name; int major, minor; } cards[] = {%s};
static int visible[8], count;
extern "C" {
int cuInit(unsigned) {
  const int all = sizeof cards / sizeof *cards;
  const char *listed = getenv("CUDA_VISIBLE_DEVICES");
  if (!listed) for (; count < all; ++count) visible[count] = count;
  else for (char *x = strtok(strdup(listed), ","); x; x = strtok(nullptr, ",")) {
    int place = atoi(x + strcspn(x, "0123456789"));  // "1", or "MIG-1" for a UUID.
    if (place >= all) break;
    visible[count++] = place;
  }
  return count ? %d : 100;
}
int cuGetErrorName(int status, const char **name) {
  *name = status == 100 ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
  return 0;
}
int cuDriverGetVersion(int *version) { *version = %d; return 0; }
int cuDeviceGetCount(int *out) { *out = count; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = visible[ordinal]; return 0; }
int cuDeviceGetName(char *out, int room, int device) {
  snprintf(out, room, "%%s", cards[device].name);
  return 0;
}
int cuDeviceGetUuid_v2(char *out, int device) { memset(out, device + 1, 16); return 0; }
int cuDeviceGetAttribute(int *out, int which, int device) {
  *out = which == 20 ? %d : which == 75 ? cards[device].major : cards[device].minor;
  return which != 20 && which != 75 && which != 76;
}
}
"""
H100, L4, V100 = ("NVIDIA H100", 9, 0), ("NVIDIA L4", 8, 9), ("Tesla V100-SXM2", 7, 0)


def driver(folder, *cards, version=13000, status=0, mode=0):
    """The variables that load it. `cards` are in CUDA's order, fastest first."""
    folder.mkdir(exist_ok=True)
    listed = ", ".join('{{"{}", {}, {}}}'.format(*card) for card in cards)
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=SOURCE % (listed, status, version, mode), text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
