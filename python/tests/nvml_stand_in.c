// As much of libnvidia-ml.so.1 as the client calls. It has one device, whose state comes from the environment.
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6, CLOCK_SM = 1 };

static int the_device;

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
  *device = &the_device;
  return strcmp(uuid, "GPU-1234") == 0 ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetCurrentClocksEventReasons(void *device, unsigned long long *reasons) {
  *reasons = strtoull(getenv("NVML_REASONS"), NULL, 10);
  return device == &the_device ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetClockInfo(void *device, int type, unsigned *megahertz) {
  *megahertz = 1500;
  return type == CLOCK_SM ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetMaxClockInfo(void *device, int type, unsigned *megahertz) {
  *megahertz = 2000;
  return type == CLOCK_SM ? SUCCESS : INVALID_ARGUMENT;
}
