// A stand-in for the CUDA driver and NCCL, which takes a rank as far as joining its communicator. There the process reports what
// NCCL was given, and ends. Its cards are the numbers in CUDA_VISIBLE_DEVICES, and a card's number is its UUID.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    char text[128];
} UniqueId;

static int own_device = -1;

static const char *variable(const char *name) { return getenv(name) ? getenv(name) : ""; }

// Each card is one digit, and a comma.
static int card(int device) { return variable("CUDA_VISIBLE_DEVICES")[2 * device] - '0'; }

int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *count) { return *count = (int)(strlen(variable("CUDA_VISIBLE_DEVICES")) + 1) / 2, 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return uuid[15] = (char)card(device), 0; }
// So the compute capability is 8.8.
int cuDeviceGetAttribute(int *value) { return *value = 8, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &own_device, own_device = device, 0; }

int nvrtcVersion(int *major, int *minor) { return *major = 13, *minor = 0, 0; }

const char *ncclGetErrorString(void) { return "no interface"; }
const char *ncclGetLastError(void) { return "as asked"; }

int ncclGetUniqueId(UniqueId *id) {
    snprintf(id->text, sizeof id->text, "%d", getpid());
    return getenv("STAND_IN_FAILS") ? 2 : 0;
}

int ncclCommInitRankConfig(void **communicator, int ranks, UniqueId id, int rank) {
    (void)communicator;
    FILE *reports = fopen(variable("STAND_IN_REPORTS"), "a");
    fprintf(reports, "{\"rank\": %d, \"ranks\": %d, \"id\": %s, \"pid\": %d, \"card\": %d, ", rank, ranks, id.text, getpid(), card(own_device));
    fprintf(reports, "\"comm_id\": \"%s\", \"host_id\": \"%s\", \"interface\": \"%s\", \"ib_disable\": \"%s\"}\n", variable("NCCL_COMM_ID"),
            variable("NCCL_HOSTID"), variable("NCCL_SOCKET_IFNAME"), variable("NCCL_IB_DISABLE"));
    fclose(reports);
    _exit(0);
}

// These succeed, and do nothing.
#define IDLE(name) \
    int name(void) { return 0; }

IDLE(cuInit) IDLE(cuDeviceGetName) IDLE(cuDeviceTotalMem_v2) IDLE(cuCtxPushCurrent_v2) IDLE(cuCtxPopCurrent_v2)
IDLE(cuThreadExchangeStreamCaptureMode) IDLE(cuMemPoolCreate) IDLE(cuStreamCreateWithPriority) IDLE(cublasLtMatmul) IDLE(cudnnGetVersion)
IDLE(nvrtcGetPTXSize) IDLE(nvrtcGetPTX) IDLE(nvrtcGetErrorString) IDLE(nvrtcCreateProgram) IDLE(nvrtcDestroyProgram) IDLE(nvrtcCompileProgram)
IDLE(nvrtcGetProgramLogSize) IDLE(nvrtcGetProgramLog) IDLE(nvrtcGetCUBINSize) IDLE(nvrtcGetCUBIN)
IDLE(ncclCommSplit) IDLE(ncclCommCount) IDLE(ncclCommUserRank) IDLE(ncclCommCuDevice) IDLE(ncclCommGetAsyncError) IDLE(ncclCommFinalize)
IDLE(ncclCommDestroy) IDLE(ncclCommAbort) IDLE(ncclGroupStart) IDLE(ncclGroupEnd) IDLE(ncclSend) IDLE(ncclRecv)
