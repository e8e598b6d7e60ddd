// A stand-in for the CUDA runtime, driver and cuBLAS: two "H100s" whose memory is host memory and whose kernels do
// nothing. torch's own CUDA code (allocator, device checks, SDPA choice, CUDAGraph) runs for real on top of it.
#define _GNU_SOURCE
#include <driver_types.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
typedef void* P;
long n_launch, n_sync, n_malloc, n_free, n_capture, n_replay, n_destroy_in_capture, n_wrong_device, n_blas, n_copy,
    bytes_to_host, move_big = 1;
P blas_workspace, capturing;
int capture_device;
static int broken;
static pthread_t capturer;
static long ids, handles = 0x1000;
static __thread int dev, last;
static struct {
  char* p;
  size_t n;
  int dev;
  long serial;
} blocks[65536];
static int nblocks;
static pthread_mutex_t mu = PTHREAD_MUTEX_INITIALIZER;
static int find(P p) {
  for (int i = 0; i < nblocks; i++)
    if ((char*)p >= blocks[i].p && (char*)p < blocks[i].p + blocks[i].n) return i;
  return -1;
}
long serial_of(P p) {
  int i = find(p);
  return i < 0 ? 0 : blocks[i].serial;
}
static P take(size_t n, int d) {
  P p = mmap(0, n ? n : 1, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  pthread_mutex_lock(&mu);
  blocks[nblocks].p = p;
  blocks[nblocks].n = n ? n : 1;
  blocks[nblocks].dev = d;
  blocks[nblocks++].serial = ++ids;
  pthread_mutex_unlock(&mu);
  return p;
}
static int drop(P p) {
  pthread_mutex_lock(&mu);
  int i = find(p);
  if (i >= 0) {
    munmap(p, blocks[i].n);
    blocks[i] = blocks[--nblocks];
  }
  pthread_mutex_unlock(&mu);
  return 0;
}
static int illegal(void) {
  broken = 1;
  return last = 900;
}
static int mine(void) { return capturing && pthread_equal(capturer, pthread_self()); }
static int on(P s) { return capturing && s == capturing; }
int cudaGetLastError(void) {
  int e = last;
  last = 0;
  return e;
}
int cudaGetDeviceCount(int* n) {
  *n = 2;
  return 0;
}
int cudaGetDevice(int* d) {
  *d = dev;
  return 0;
}
int cudaSetDevice(int d) {
  dev = d;
  return 0;
}
int cudaDriverGetVersion(int* v) {
  *v = 13000;
  return 0;
}
int cudaRuntimeGetVersion(int* v) {
  *v = 13000;
  return 0;
}
int cudaGetDeviceProperties(struct cudaDeviceProp* p, int d) {
  memset(p, 0, sizeof *p);
  strcpy(p->name, "null H100");
  p->major = 9;
  p->totalGlobalMem = 85e9;
  p->multiProcessorCount = 132;
  p->warpSize = 32;
  p->maxThreadsPerBlock = 1024;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 2147483647;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = 232448;
  p->sharedMemPerMultiprocessor = 233472;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->l2CacheSize = 50 << 20;
  p->maxBlocksPerMultiProcessor = 32;
  p->memoryBusWidth = 5120;
  p->unifiedAddressing = 1;
  return 0;
}
int cudaDeviceGetAttribute(int* v, int a, int d) {
  switch (a) {
    case 1:
      *v = 1024;
      break;
    case 5:
      *v = 2147483647;
      break;
    case 6:
    case 7:
      *v = 65535;
      break;
    case 8:
      *v = 49152;
      break;
    case 10:
      *v = 32;
      break;
    case 12:
    case 82:
      *v = 65536;
      break;
    case 13:
    case 36:
      *v = 1980000;
      break;
    case 16:
      *v = 132;
      break;
    case 37:
      *v = 5120;
      break;
    case 39:
      *v = 2048;
      break;
    case 75:
      *v = 9;
      break;
    case 76:
      *v = 0;
      break;
    case 81:
      *v = 233472;
      break;
    case 97:
      *v = 232448;
      break;
    default:
      *v = 1;
  }
  return 0;
}
int cudaFuncGetAttributes(struct cudaFuncAttributes* a, P f) {
  memset(a, 0, sizeof *a);
  a->ptxVersion = a->binaryVersion = 90;
  a->maxThreadsPerBlock = 1024;
  a->numRegs = 32;
  return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n) {
  *n = 4;
  return 0;
}
int cudaMemGetInfo(size_t* f, size_t* t) {
  *f = *t = 85e9;
  for (int i = 0; i < nblocks; i++)
    if (blocks[i].dev == dev) *f -= blocks[i].n;
  return 0;
}
int cudaMalloc(P* p, size_t n) {
  size_t f, t;
  cudaMemGetInfo(&f, &t);
  if (n > f) return last = 2;
  n_malloc++;
  *p = take(n, dev);
  return 0;
}
int cudaFree(P p) {
  n_free += p != 0;
  return drop(p);
}
int cudaHostAlloc(P* p, size_t n, int f) {
  *p = take(n, -1);
  return 0;
}
int cudaFreeHost(P p) { return drop(p); }
int cudaPointerGetAttributes(struct cudaPointerAttributes* a, P p) {
  int i = find(p);
  memset(a, 0, sizeof *a);
  a->type = i < 0 ? 0 : blocks[i].dev < 0 ? 1 : 2;
  a->device = i < 0 || blocks[i].dev < 0 ? 0 : blocks[i].dev;
  a->devicePointer = a->hostPointer = p;
  return 0;
}
int cudaMemcpyAsync(P d, P s, size_t n, int k, P st) {
  n_copy++;
  if (k == cudaMemcpyDeviceToHost) bytes_to_host += n;
  if (!on(st) && (move_big || n < 1 << 20)) memmove(d, s, n);
  return 0;
}
int cudaMemcpy(P d, P s, size_t n, int k) {
  memmove(d, s, n);
  return 0;
}
int cudaMemcpyPeerAsync(P d, int a, P s, int b, size_t n) {
  memmove(d, s, n);
  return 0;
}
int cudaDeviceCanAccessPeer(int* c) {
  *c = 0;
  return 0;
}
int cudaMemsetAsync(P d, int v, size_t n, P st) {
  n_launch++;
  if (!on(st) && (move_big || n < 1 << 20)) memset(d, v, n);
  return 0;
}
int cudaStreamSynchronize(P s) {
  n_sync++;
  return on(s) ? illegal() : 0;
}
int cudaEventSynchronize(P e) {
  n_sync++;
  return mine() ? illegal() : 0;
}
int cudaDeviceSynchronize(void) {
  n_sync++;
  return capturing && dev == capture_device ? illegal() : 0;
}
int cudaDeviceGetStreamPriorityRange(int* a, int* b) {
  *a = 0;
  *b = -5;
  return 0;
}
int cudaStreamCreateWithPriority(P* s) {
  *s = (P)(handles += 16);
  return 0;
}
int cudaStreamGetPriority(P s, int* p) {
  *p = 0;
  return 0;
}
int cudaEventCreateWithFlags(P* e) {
  *e = (P)(handles += 16);
  return 0;
}
int cudaEventElapsedTime(float* t) {
  *t = 20;
  return 0;
}
int cudaStreamBeginCapture(P s, int mode) {
  if (capturing) return last = 401;
  capturing = s;
  capture_device = dev;
  capturer = pthread_self();
  broken = 0;
  n_capture++;
  return 0;
}
int cudaStreamEndCapture(P s, P* g) {
  capturing = 0;
  *g = broken ? 0 : (P)(handles += 16);
  return broken ? last = 901 : 0;
}
int cudaStreamIsCapturing(P s, int* st) {
  *st = on(s);
  return 0;
}
int cudaStreamGetCaptureInfo(P s, int* st, unsigned long long* id, P* g) {
  *st = on(s);
  if (id) *id = n_capture;
  if (g) *g = (P)16;
  return 0;
}
int cudaGraphGetNodes(P g, P n, size_t* c) {
  *c = 1;
  return 0;
}
int cudaGraphInstantiateWithFlags(P* e) {
  *e = (P)(handles += 16);
  return 0;
}
int cudaGraphInstantiate(P* e) {
  *e = (P)(handles += 16);
  return 0;
}
int cudaGraphLaunch(void) {
  n_replay++;
  return 0;
}
int cudaGraphExecDestroy(P e) {
  n_destroy_in_capture += mine();
  return 0;
}
int cudaLaunchKernel(void) {
  n_launch++;
  return 0;
}
int cudaLaunchKernelExC(void) {
  n_launch++;
  return 0;
}
int __cudaLaunchKernel(void) {
  n_launch++;
  return 0;
}
P __cudaRegisterFatBinary(void) {
  static P h[4];
  return h;
}
int cudaGetDriverEntryPointByVersion(const char* s, P* f, unsigned v, unsigned long long fl, int* st) {
  extern P dlsym(P, const char*);
  *f = dlsym(0, s);
  if (st) *st = *f ? 0 : 1;
  return 0;
}
// cuBLAS
int cublasCreate_v2(P* h) {
  *h = (P)(handles += 16);
  return 0;
}
int cublasLtCreate(P* h) {
  *h = (P)(handles += 16);
  return 0;
}
int cublasSetWorkspace_v2(P h, P w, size_t n) {
  blas_workspace = w;
  return 0;
}
int cublasGemmEx(void) {
  n_launch++;
  n_blas++;
  return 0;
}
int cublasLtMatmul(void) {
  n_launch++;
  n_blas++;
  return 0;
}
int cublasSgemm_v2(void) {
  n_launch++;
  n_blas++;
  return 0;
}
int cublasLtMatmulAlgoGetHeuristic(P a, P b, P c, P d, P e, P f, P g, int n, P r, int* got) {
  *got = 1;
  return 0;
}
// the driver, for Triton and Inductor
int cuDevicePrimaryCtxGetState(int d, unsigned* f, int* a) {
  *f = 0;
  *a = 1;
  return 0;
}
int cuCtxGetCurrent(P* c) {
  *c = (P)16;
  return 0;
}
int cuCtxGetDevice(int* d) {
  *d = dev;
  return 0;
}
int cuDeviceGet(int* d, int o) {
  *d = o;
  return 0;
}
int cuDeviceGetAttribute(int* v, int a, int d) { return cudaDeviceGetAttribute(v, a, d); }
int cuModuleLoadData(P* m) {
  *m = (P)16;
  return 0;
}
int cuModuleLoad(P* m) {
  *m = (P)16;
  return 0;
}
int cuModuleGetFunction(P* f) {
  *f = (P)16;
  return 0;
}
int cuFuncGetAttribute(int* v, int a) {
  *v = a == 0 ? 1024 : a == 4 ? 32 : 0;
  return 0;
}
int cuPointerGetAttribute(P* out, int a, P p) {
  int i = find(p);
  if (i < 0) return 1;
  n_wrong_device += blocks[i].dev >= 0 && blocks[i].dev != dev;
  *out = p;
  return 0;
}
int cuLaunchKernel(void) {
  n_launch++;
  return 0;
}
int cuLaunchKernelEx(void) {
  n_launch++;
  return 0;
}
int cuGetErrorString(int e, const char** s) {
  *s = "null driver";
  return 0;
}
