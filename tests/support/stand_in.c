/* A stand-in for NVIDIA's driver: one H100 whose memory is the host's and whose streams run at once.
   It has only what XLA asks for. Kernels are not run here: each launch goes to a hook. */
#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ANSWER(name, type, value) int name(type *out) { *out = (value); return 0; }
#define HANDLE(name) ANSWER(name, void *, malloc(1))
#define IGNORE(name) int name() { return 0; }
#define MEMORY_BYTES ((size_t)1 << 28)

enum { OUT_OF_MEMORY = 2, NOT_FOUND = 500 };
typedef struct { const char *image; char *name; } Function;

/* For the tests */
int (*launch_hook)(const char *name, const char *image, unsigned *sizes, void **parameters);
int graph_launches;

/* The device */
ANSWER(cuDriverGetVersion, int, 13000)
ANSWER(cudaDriverGetVersion, int, 13000)
ANSWER(cudaRuntimeGetVersion, int, 13000)
ANSWER(cuDeviceGetCount, int, 1)
ANSWER(cudaGetDeviceCount, int, 1)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cuCtxGetDevice, int, 0)
ANSWER(cuDeviceTotalMem_v2, size_t, MEMORY_BYTES)
int cuMemGetInfo_v2(size_t *available, size_t *total) { *available = *total = MEMORY_BYTES; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Stand-in"); return 0; }
int cuDeviceGetPCIBusId(char *id) { strcpy(id, "0000:00:00.0"); return 0; }
int nvmlSystemGetDriverVersion(char *version) { strcpy(version, "580.0.0"); return 0; }
int cudnnGetProperty(int part, int *out) { *out = part == 0 ? 9 : 99; return 0; }
int cuGetErrorName(int error, const char **text) { *text = "STAND_IN_ERROR"; return 0; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

int cuDeviceGetAttribute(int *out, int attribute) {
  static const int values[256] = {
      [1] = 1024,      [2] = 1024,   [3] = 1024,    [4] = 64,       [5] = INT32_MAX, [6] = 65535,
      [7] = 65535,     [8] = 49152,  [10] = 32,     [12] = 65536,   [13] = 1980000,  [16] = 132,
      [36] = 2619000,  [37] = 5120,  [38] = 52428800, [39] = 2048,  [75] = 9,        [81] = 233472,
      [82] = 65536,    [97] = 232448, [102] = 1,    [106] = 32};
  *out = values[attribute & 255];
  return 0;
}

/* Contexts, streams and events */
static char the_context;
static __thread void *current;
ANSWER(cuDevicePrimaryCtxRetain, void *, &the_context)
ANSWER(cuCtxGetCurrent, void *, current)
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = *active = 0; return 0; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = *greatest = 0; return 0; }
int cuStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
HANDLE(cuStreamCreate)
HANDLE(cuStreamCreateWithPriority)
HANDLE(cuEventCreate)

/* Memory. It is never freed. */
enum { CONTEXT = 1, MEMORY_TYPE = 2, IS_MANAGED = 8, ORDINAL = 9, HOST = 1, DEVICE = 2 };
static char memory[MEMORY_BYTES] __attribute__((aligned(4096)));
static size_t memory_used;
static int allocate(void **out, size_t size) { return posix_memalign(out, 4096, size) ? OUT_OF_MEMORY : 0; }
static int allocate_on_device(void **out, size_t size) {
  size_t start = __atomic_fetch_add(&memory_used, (size + 4095) & ~(size_t)4095, __ATOMIC_SEQ_CST);
  *out = memory + start;
  return start + size > MEMORY_BYTES ? OUT_OF_MEMORY : 0;
}
int cuPointerGetAttribute(void *out, int attribute, char *pointer) {
  if (attribute == CONTEXT) *(void **)out = &the_context;
  int on_device = pointer >= memory && pointer < memory + MEMORY_BYTES;
  if (attribute == MEMORY_TYPE) *(int *)out = on_device ? DEVICE : HOST;
  if (attribute == ORDINAL || attribute == IS_MANAGED) *(int *)out = 0;
  return 0;
}
int cuPointerGetAttributes(unsigned count, int *attributes, void **out, char *pointer) {
  while (count--) cuPointerGetAttribute(out[count], attributes[count], pointer);
  return 0;
}
static int copy(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }
#define COPY(name) int name(void *to, const void *from, size_t size) { return copy(to, from, size); }
int cuMemHostAlloc(void **out, size_t size) { return allocate(out, size); }
int cuMemAlloc_v2(void **out, size_t size) { return allocate_on_device(out, size); }
int cuMemAddressReserve(void **out, size_t size) { return allocate_on_device(out, size); }
ANSWER(cuMemGetAllocationGranularity, size_t, 4096)
HANDLE(cuMemCreate)
COPY(cuMemcpyHtoDAsync_v2)
COPY(cuMemcpyDtoHAsync_v2)
COPY(cuMemcpyDtoDAsync_v2)
COPY(cuMemcpyHtoD_v2)
COPY(cuMemcpyDtoH_v2)
COPY(cudaMemcpyAsync)
int cuMemsetD8Async(void *to, unsigned char value, size_t count) { memset(to, value, count); return 0; }
int cuMemsetD32Async(uint32_t *to, uint32_t value, size_t count) {
  while (count--) to[count] = value;
  return 0;
}

/* Code */
int cuModuleLoadData(const char **module, const char *image) {
  *module = memcmp(image, ELFMAG, SELFMAG) ? strdup(image) : image; /* XLA keeps a binary alive, but not PTX. */
  return 0;
}
int cuModuleLoadDataEx(const char **module, const char *image) { return cuModuleLoadData(module, image); }
int cuModuleLoadFatBinary(const char **module, const char *image) { return cuModuleLoadData(module, image); }

/* A program's constants are symbols of an ELF file. */
int cuModuleGetGlobal_v2(void **out, size_t *size, const char *elf, const char *name) {
  const Elf64_Shdr *sections = (void *)(elf + ((Elf64_Ehdr *)elf)->e_shoff);
  const Elf64_Shdr *table = sections;
  while (table->sh_type != SHT_SYMTAB) table++;
  const Elf64_Sym *symbol = (void *)(elf + table->sh_offset);
  for (size_t left = table->sh_size / sizeof *symbol; left--; symbol++) {
    if (strcmp(elf + sections[table->sh_link].sh_offset + symbol->st_name, name)) continue;
    const Elf64_Shdr *section = sections + symbol->st_shndx;
    if (allocate_on_device(out, *size = symbol->st_size)) return OUT_OF_MEMORY;
    const char *section_names = elf + sections[((Elf64_Ehdr *)elf)->e_shstrndx].sh_offset;
    int initialised = !strcmp(section_names + section->sh_name, ".nv.global.init");
    return initialised ? copy(*out, elf + section->sh_offset + symbol->st_value, *size) : 0;
  }
  return NOT_FOUND;
}

int cuModuleGetFunction(Function **out, const char *module, const char *name) {
  *out = malloc(sizeof(Function));
  **out = (Function){module, strdup(name)};
  return 0;
}
ANSWER(cuFuncGetAttribute, int, 0)
int cuLaunchKernel(Function *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **parameters) {
  return launch_hook(f->name, f->image, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, parameters);
}
int cuLaunchKernelEx(unsigned *sizes, Function *f, void **parameters) {
  return launch_hook(f->name, f->image, sizes, parameters);
}

/* Graphs. Their nodes are kernels, which run in the order in which they were added. */
enum { KERNEL_NODE = 0, NOT_SUPPORTED = 801, MOST_NODES = 256, MOST_PARAMETERS = 512 };
typedef struct { Function *function; unsigned sizes[7]; void **parameters; } Kernel;
typedef struct { int type, reserved[3]; Kernel kernel; } NodeParameters;
typedef struct { Kernel kernel; uint64_t values[MOST_PARAMETERS]; void *pointers[MOST_PARAMETERS]; } Node;
typedef struct { size_t count; Node *nodes[MOST_NODES]; } Graph;

/* Each is a pointer. PTX lists them, and a binary has their size in bytes as an attribute of the kernel. */
static int count_parameters(const Function *f) {
  const char *image = f->image;
  char name[1024];
  int count = 0;
  if (memcmp(image, ELFMAG, SELFMAG)) {
    snprintf(name, sizeof name, "%s(", f->name);
    const char *at = strstr(image, name), *end = strchr(at, ')');
    while ((at = strstr(at + 1, ".param")) && at < end) count++;
    return count;
  }
  const Elf64_Ehdr *header = (void *)image;
  const Elf64_Shdr *sections = (void *)(image + header->e_shoff), *info = sections;
  snprintf(name, sizeof name, ".nv.info.%s", f->name);
  while (strcmp(image + sections[header->e_shstrndx].sh_offset + info->sh_name, name)) info++;
  enum { SIZED = 4, PARAMETER_BYTES = 0x19 };
  const struct { uint8_t format, attribute; uint16_t value; } *entry = (void *)(image + info->sh_offset);
  while (entry->attribute != PARAMETER_BYTES) entry += 1 + (entry->format == SIZED ? entry->value / 4 : 0);
  return entry->value / 8;
}

int cuGraphExecKernelNodeSetParams_v2(Graph *graph, Node *node, const Kernel *kernel) {
  node->kernel = *kernel;
  for (int k = count_parameters(kernel->function); k--;) {
    node->values[k] = *(uint64_t *)kernel->parameters[k];
    node->pointers[k] = node->values + k;
  }
  return 0;
}
int cuGraphExecNodeSetParams(Graph *graph, Node *node, const NodeParameters *parameters) {
  return cuGraphExecKernelNodeSetParams_v2(graph, node, &parameters->kernel);
}
int cuGraphAddKernelNode_v2(Node **out, Graph *graph, void *after, size_t count, const Kernel *kernel) {
  if (graph->count == MOST_NODES) return OUT_OF_MEMORY;
  *out = graph->nodes[graph->count++] = malloc(sizeof(Node));
  return cuGraphExecKernelNodeSetParams_v2(graph, *out, kernel);
}
int cuGraphAddNode_v2(Node **out, Graph *graph, void *after, void *edges, size_t count, NodeParameters *node) {
  if (node->type != KERNEL_NODE) return NOT_SUPPORTED;
  return cuGraphAddKernelNode_v2(out, graph, after, count, &node->kernel);
}
int cuGraphGetNodes(Graph *graph, Node **nodes, size_t *count) {
  if (nodes) memcpy(nodes, graph->nodes, graph->count * sizeof *nodes);
  *count = graph->count;
  return 0;
}
int cuGraphNodeGetType(Node *node, int *type) { *type = KERNEL_NODE; return 0; }
ANSWER(cuGraphCreate, Graph *, calloc(1, sizeof(Graph)))
int cuGraphInstantiateWithFlags(Graph **out, Graph *graph) { *out = graph; return 0; }
int cuGraphLaunch(Graph *graph) {
  int error = 0;
  for (Node **node = graph->nodes; !error && node < graph->nodes + graph->count; node++)
    error = cuLaunchKernelEx((*node)->kernel.sizes, (*node)->kernel.function, (*node)->pointers);
  graph_launches++;
  return error;
}
IGNORE(cuGraphDestroy) IGNORE(cuGraphExecDestroy) IGNORE(cuDeviceGraphMemTrim)

/* What needs no work here. XLA reports an error for a function that is missing. */
IGNORE(__cudaRegisterFatBinary) IGNORE(__cudaRegisterFatBinaryEnd) IGNORE(__cudaRegisterFunction)
IGNORE(__cudaRegisterVar) IGNORE(__cudaUnregisterFatBinary) IGNORE(cuCtxSynchronize) IGNORE(cuEventDestroy_v2)
IGNORE(cuEventElapsedTime_v2) IGNORE(cuEventRecord) IGNORE(cuEventSynchronize) IGNORE(cuFuncSetAttribute)
IGNORE(cuFuncSetCacheConfig) IGNORE(cuInit) IGNORE(cuMemAddressFree) IGNORE(cuMemFreeHost)
IGNORE(cuMemFree_v2) IGNORE(cuMemMap) IGNORE(cuMemRelease) IGNORE(cuMemSetAccess) IGNORE(cuMemUnmap)
IGNORE(cuModuleUnload) IGNORE(cuStreamDestroy_v2) IGNORE(cuStreamQuery) IGNORE(cuStreamSynchronize)
IGNORE(cuStreamWaitEvent) IGNORE(cudaGetFuncBySymbol) IGNORE(cudaPeekAtLastError) IGNORE(cudnnCreate)
IGNORE(cudnnDestroy) IGNORE(cudnnGetVersion) IGNORE(nvmlDeviceGetCurrPcieLinkGeneration)
IGNORE(nvmlDeviceGetCurrPcieLinkWidth) IGNORE(nvmlDeviceGetFieldValues) IGNORE(nvmlDeviceGetGpuFabricInfoV)
IGNORE(nvmlDeviceGetHandleByPciBusId_v2) IGNORE(nvmlDeviceGetMigMode) IGNORE(nvmlDeviceGetNvLinkState)
IGNORE(nvmlInit_v2) IGNORE(nvmlSystemGetConfComputeState)
