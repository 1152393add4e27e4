/* A CUDA runtime that describes a GPU and computes nothing. Preloaded, it lets torch's CUDA build choose kernels,
 * allocate and record graphs as it would on that GPU. Device memory is only addresses, and reads as zeros. */

#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SUCCEEDS(name) int stub_##name(void) __asm__(#name); int stub_##name(void) { return 0; }
#define LAUNCHES(name) int stub_##name(void) __asm__(#name); int stub_##name(void) { launches++; return 0; }
#define MAKES(name) int stub_##name(void **) __asm__(#name); int stub_##name(void **out) { *out = handle(); return 0; }

long launches; /* read from Python */
static cudaStream_t capturing;
static unsigned long long captures;
static uintptr_t handles = 0x1000, next_address = 1ull << 44;

static void *handle(void) { return (void *)__sync_add_and_fetch(&handles, 0x100); }
static long setting(const char *name) { return atol(getenv(name)); }
static int is_capturing(cudaStream_t stream) { return capturing && stream == capturing; }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){
        .major = setting("DESCRIBED_CAPABILITY") / 10,
        .minor = setting("DESCRIBED_CAPABILITY") % 10,
        .multiProcessorCount = setting("DESCRIBED_PROCESSORS"),
        .maxThreadsPerMultiProcessor = setting("DESCRIBED_THREADS"),
        .sharedMemPerBlockOptin = setting("DESCRIBED_SHARED_BYTES"),
        .sharedMemPerMultiprocessor = setting("DESCRIBED_SHARED_BYTES"),
        .totalGlobalMem = setting("DESCRIBED_GIB") << 30,
        .sharedMemPerBlock = 48 << 10,
        .l2CacheSize = 4 << 20,
        .warpSize = 32,
        .regsPerBlock = 1 << 16,
        .regsPerMultiprocessor = 1 << 16,
        .maxThreadsPerBlock = 1024,
        .maxBlocksPerMultiProcessor = 16,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    snprintf(card->name, sizeof card->name, "described %s", getenv("DESCRIBED_NAME"));
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = setting("DESCRIBED_CAPABILITY") / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = setting("DESCRIBED_CAPABILITY") % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = setting("DESCRIBED_PROCESSORS"); break;
    default: *value = 1 << 16;
    }
    return 0;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *kernel, const void *function) {
    int version = setting("DESCRIBED_CAPABILITY");
    *kernel = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = version, .binaryVersion = version};
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *f, int s, size_t m, unsigned x) {
    return *n = 2, 0;
}

cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, 0; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, 0; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -1, 0; }
cudaError_t cudaMemGetInfo(size_t *spare, size_t *all) { return *spare = *all = setting("DESCRIBED_GIB") << 30, 0; }
cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) { return *out = malloc(size), 0; }
cudaError_t cudaFreeHost(void *memory) { return free(memory), 0; }
cudaError_t cudaEventElapsedTime(float *time, cudaEvent_t start, cudaEvent_t end) { return *time = 1, 0; }

cudaError_t cudaMalloc(void **out, size_t size) {
    return *out = (void *)__sync_fetch_and_add(&next_address, (size | ((1 << 21) - 1)) + 1), 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
    return *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered}, 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
    return launches++, 0;
}

/* As on a GPU, a capture cannot wait for the device. */
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return is_capturing(stream) ? cudaErrorStreamCaptureUnsupported : 0;
}

cudaError_t cudaDeviceSynchronize(void) { return capturing ? cudaErrorStreamCaptureUnsupported : 0; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return capturing = stream, captures++, 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return capturing = NULL, *graph = handle(), 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    if (id) *id = captures;
    if (graph) *graph = handle();
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }

int cublasLtMatmulAlgoGetHeuristic(void *l, void *op, void *a, void *b, void *c, void *d, void *p, int n, void *r,
                                   int *found) {
    return *found = 1, 0;
}

MAKES(cuCtxGetCurrent) MAKES(cublasCreate_v2) MAKES(cudaGraphInstantiateWithFlags) MAKES(__cudaGetKernel)
MAKES(cudaStreamCreateWithPriority) MAKES(cudaEventCreateWithFlags) MAKES(cudaEventCreate)
MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatmulPreferenceCreate) MAKES(cublasLtMatrixLayoutCreate)

LAUNCHES(__cudaLaunchKernel) LAUNCHES(cudaLaunchKernel) LAUNCHES(cudaLaunchKernelExC) LAUNCHES(cudaMemsetAsync)
LAUNCHES(cublasGemmEx) LAUNCHES(cublasGemmStridedBatchedEx) LAUNCHES(cublasLtMatmul) LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemm_v2) LAUNCHES(cublasSgemmStridedBatched) LAUNCHES(cublasSgemv_v2)

SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError) SUCCEEDS(cudaSetDevice) SUCCEEDS(cudaFree)
SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventSynchronize) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaGraphLaunch) SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode) SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatmulDescSetAttribute) SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
