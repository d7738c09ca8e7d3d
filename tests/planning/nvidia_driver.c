// Stands in for libnvidia-ml.so.1 and libcuda.so.1. Each reads its GPUs from a variable, as rows
// of "name total free capability state;" with sizes in GiB.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char name[64], state[16]; size_t total, free; int capability; } Gpu;
static Gpu gpus[8], *current;
static int count;

static int read_gpus(const char *variable) {
  const char *rows = getenv(variable);
  int used;
  if (!rows) return 0;
  for (count = 0; count < 8; count++, rows += used) {
    Gpu *g = &gpus[count];
    if (sscanf(rows, " %63s %zu %zu %d %15[a-z];%n", g->name, &g->total, &g->free, &g->capability,
               g->state, &used) != 5) break;
    g->total <<= 30, g->free <<= 30;
  }
  return 1;
}
static int is(Gpu *g, const char *state) { return !strcmp(g->state, state); }

enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };
int nvmlInitWithFlags(unsigned flags) { return read_gpus("MOCK_NVML") ? 0 : DRIVER_NOT_LOADED; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *n) { *n = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Gpu **g) { *g = &gpus[i]; return is(*g, "lost") * GPU_IS_LOST; }
int nvmlDeviceGetName(Gpu *g, char *out, unsigned size) { snprintf(out, size, "%s", g->name); return 0; }
int nvmlDeviceGetUUID(Gpu *g, char *out, unsigned size) { snprintf(out, size, "GPU-a%d-ff", (int)(g - gpus)); return 0; }
int nvmlDeviceGetMigMode(Gpu *g, unsigned *now, unsigned *next) {
  *now = is(g, "mig"), *next = !*now;
  return g->capability % 10 ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetCudaComputeCapability(Gpu *g, int *major, int *minor) {
  *major = g->capability / 10, *minor = g->capability % 10;
  return 0;
}
int nvmlDeviceGetMemoryInfo(Gpu *g, unsigned long long *out) {
  out[0] = g->total, out[1] = g->free, out[2] = g->total - g->free;
  return is(g, "unified") ? NOT_SUPPORTED : is(g, "forbidden") ? NO_PERMISSION : 0;
}

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201 };
int cuInit(unsigned flags) { return read_gpus("MOCK_CUDA") ? 0 : NO_DEVICE; }
int cuGetErrorString(int status, const char **out) {
  *out = status == NO_DEVICE ? "no CUDA-capable device is detected" : status == OUT_OF_MEMORY ? "out of memory" : NULL;
  return 0;
}
int cuDeviceGetCount(int *n) { *n = count; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *out, int size, int i) { snprintf(out, size, "%s", gpus[i].name); return 0; }
int cuDevicePrimaryCtxRetain(Gpu **g, int i) {
  if (is(*g = &gpus[i], "crash")) _Exit(1);
  return is(*g, "full") * OUT_OF_MEMORY;
}
int cuDevicePrimaryCtxRelease_v2(int i) { current = NULL; return 0; }
int cuCtxSetCurrent(Gpu *g) { current = g; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
  if (!current) return INVALID_CONTEXT;
  *free = current->free, *total = current->total;
  return 0;
}
int cuDeviceGetAttribute(int *out, int attribute, int i) {
  if (attribute == 18) *out = is(&gpus[i], "unified");
  else if (attribute == 75) *out = gpus[i].capability / 10;
  else if (attribute == 76) *out = gpus[i].capability % 10;
  else return INVALID_VALUE;
  return 0;
}
