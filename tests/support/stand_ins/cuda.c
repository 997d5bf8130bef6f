// NVIDIA's driver for four cards, with the prototypes and versioned names of its own cuda.h.
// A card's memory is a memfd. Streams are in support/cards.py, which is handed each copy.
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CARDS 4
#define SPANS 1024
#define WIDE 0x7f0012345600  // so that a handle passed as 32 bits is refused
#define FREED 0xDD

// What tests set and read. Calls hold the GIL, so nothing here needs a lock.
int version, refuses, same_addresses, exclusive, taken, held, batches;
int active[CARDS], sticky[CARDS];
size_t pin_limit, pin_room;
int (*queue_copy)(CUstream stream, int card, CUdeviceptr to, CUdeviceptr from, size_t size);
void (*run_queued)(int card);

typedef enum { NONE, OWN, OPENED, PINNED } Kind;
typedef struct { Kind kind; CUdeviceptr at; size_t size; int card, fd; } Span;
typedef struct { int pid, fd, card; size_t size; } Handle;
static Span spans[SPANS];
static __thread int stack[8], depth;

#define CARD stack[depth - 1]
#define NEED(condition) do { \
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT; \
    if (sticky[CARD]) return sticky[CARD]; \
    if (refuses || !(condition)) return CUDA_ERROR_INVALID_VALUE; \
} while (0)

void reset(void) {
    version = 13000, same_addresses = 1, refuses = exclusive = taken = held = batches = 0;
    pin_limit = 512ul << 30, pin_room = -1;
    memset(active, 0, sizeof active), memset(sticky, 0, sizeof sticky), memset(spans, 0, sizeof spans);
}
int contexts_pushed(void) { return depth; }

static Span *overlapping(CUdeviceptr at, size_t size) {
    for (Span *span = spans; span < spans + SPANS; span++)
        if (span->kind && at < span->at + span->size && span->at < at + size) return span;
    return NULL;
}
static CUresult add(Span span) {
    for (int i = 0; i < SPANS; i++)
        if (!spans[i].kind) return spans[i] = span, held++, CUDA_SUCCESS;
    return CUDA_ERROR_OUT_OF_MEMORY;
}
static CUresult drop(CUdeviceptr at, Kind kind) {
    Span *span = overlapping(at, 1);
    NEED(span && span->at == at && span->kind == kind && (kind == PINNED || span->card == CARD));
    if (kind == OWN) memset((void *)at, FREED, span->size), close(span->fd);  // borrowers see this
    if (kind != PINNED) munmap((void *)at, span->size);
    return span->kind = NONE, held--, CUDA_SUCCESS;
}
static CUresult map(CUdeviceptr *out, Kind kind, int fd, size_t size) {
    void *at = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (at == MAP_FAILED) return CUDA_ERROR_MAP_FAILED;
    return add((Span){kind, *out = (CUdeviceptr)at, size, CARD, fd});
}
// The card whose memory this is, or -1.
int card_at(CUdeviceptr at) {
    Span *span = overlapping(at, 1);
    return span && span->kind != PINNED ? span->card : -1;
}

CUresult cuInit(unsigned flags) { return flags; }
CUresult cuDriverGetVersion(int *out) { return *out = version, 0; }
CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_INVALID_VALUE ? "invalid argument"
        : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
        : error == CUDA_ERROR_DEVICE_UNAVAILABLE ? "CUDA-capable device(s) is/are busy or unavailable" : NULL;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuDeviceGet(CUdevice *card, int index) {
    return *card = index, index < 0 || index >= CARDS ? CUDA_ERROR_INVALID_DEVICE : 0;
}
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice card) {
    if (which == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) *out = same_addresses;
    else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) *out = exclusive ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : 0;
    else return CUDA_ERROR_INVALID_VALUE;
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice card) {
    if (taken) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    return *out = (CUcontext)((size_t)WIDE + card), active[card] = 1, 0;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned *flags, int *out) {
    return *flags = 0, *out = active[card], 0;
}
CUresult cuCtxPushCurrent(CUcontext context) {
    if ((size_t)context - WIDE >= CARDS) return CUDA_ERROR_INVALID_CONTEXT;
    return stack[depth++] = (size_t)context - WIDE, 0;
}
CUresult cuCtxPopCurrent(CUcontext *out) { return depth ? depth--, 0 : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxSynchronize(void) { NEED(1); run_queued(CARD); return sticky[CARD]; }

CUresult cuMemHostRegister(void *start, size_t size, unsigned flags) {
    NEED(flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    CUdeviceptr at = (CUdeviceptr)start, into_page = at % getpagesize();
    if (overlapping(at - into_page, size + into_page)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    if (size >= pin_limit || size > pin_room) return CUDA_ERROR_OUT_OF_MEMORY;
    return pin_room -= size, add((Span){PINNED, at, size});
}
CUresult cuMemHostUnregister(void *at) { return drop((CUdeviceptr)at, PINNED); }
int is_pinned(CUdeviceptr at) { Span *span = overlapping(at, 1); return span && span->kind == PINNED; }

CUresult cuMemAlloc(CUdeviceptr *out, size_t size) {
    NEED(size);
    int fd = memfd_create("card", MFD_CLOEXEC);
    if (ftruncate(fd, size) || map(out, OWN, fd, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    return memset((void *)*out, FREED, size), 0;
}
CUresult cuMemFree(CUdeviceptr at) { return drop(at, OWN); }
CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr at) {
    Span *span = overlapping(at, 1);
    NEED(span && span->kind == OWN && span->at == at && span->card == CARD);
    Handle handle = {getpid(), span->fd, span->card, span->size};
    return memcpy(out->reserved + CU_IPC_HANDLE_SIZE - sizeof handle, &handle, sizeof handle), 0;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *out, CUipcMemHandle given, unsigned flags) {
    Handle handle;
    char path[64];
    memcpy(&handle, given.reserved + CU_IPC_HANDLE_SIZE - sizeof handle, sizeof handle);
    NEED(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && handle.card == CARD);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return CUDA_ERROR_INVALID_HANDLE;
    CUresult result = map(out, OPENED, fd, handle.size);
    return close(fd), result;
}
CUresult cuIpcCloseMemHandle(CUdeviceptr at) { return drop(at, OPENED); }

// Each end of a copy lies within one allocation or registration, or outside all of them.
static int in_one_span(CUdeviceptr at, size_t size) {
    Span *span = overlapping(at, size);
    return !span || (span->at <= at && at + size <= span->at + span->size);
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    NEED(in_one_span(to, size) && in_one_span(from, size));
    return queue_copy(stream, CARD, to, from, size);
}
#undef cuMemcpyBatchAsync
#define BATCH CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, \
    CUmemcpyAttributes *how, size_t *firsts, size_t kinds
static CUresult batch(BATCH, CUstream stream) {
    NEED(version >= 12080 && stream && kinds == 1 && !*firsts);
    NEED(how->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
    NEED(how->flags == CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE);
    if (!same_addresses) return sticky[CARD] = CUDA_ERROR_ILLEGAL_ADDRESS, 0;
    CUresult result = 0;
    while (count-- && !result)  // in no promised order
        result = cuMemcpyAsync(to[count], from[count], sizes[count], stream);
    return batches++, result;
}
CUresult cuMemcpyBatchAsync_v2(BATCH, CUstream stream) {
    NEED(version >= 13000);
    return batch(to, from, sizes, count, how, firsts, kinds, stream);
}
#if CUDA_VERSION >= 13000
#define cuMemcpyBatchAsync batch_of_cuda_12
CUresult cuMemcpyBatchAsync(BATCH, size_t *failed, CUstream stream) __asm__("cuMemcpyBatchAsync");
#endif
CUresult cuMemcpyBatchAsync(BATCH, size_t *failed, CUstream stream) {
    return *failed = -1, batch(to, from, sizes, count, how, firsts, kinds, stream);
}
