// The virtual memory API of a GPU's driver, over mmap. It is compiled against the vendor's own
// header, refuses what the driver documents as invalid, and faults on a touch of unmapped memory.

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define API(name) hipError_t hipMem##name
#define PINNED hipMemAllocationTypePinned
#define ON_DEVICE hipMemLocationTypeDevice
#define READ_WRITE hipMemAccessFlagsProtReadWrite
typedef void* Address;
typedef hipMemGenericAllocationHandle_t Handle;
typedef hipMemAllocationProp Properties;
typedef hipMemAccessDesc Access;
typedef hipMemAllocationGranularity_flags Option;
#else
#include <cuda.h>
#define API(name) CUresult cuMem##name
#define PINNED CU_MEM_ALLOCATION_TYPE_PINNED
#define ON_DEVICE CU_MEM_LOCATION_TYPE_DEVICE
#define READ_WRITE CU_MEM_ACCESS_FLAGS_PROT_READWRITE
typedef CUdeviceptr Address;
typedef CUmemGenericAllocationHandle Handle;
typedef CUmemAllocationProp Properties;
typedef CUmemAccessDesc Access;
typedef CUmemAllocationGranularity_flags Option;
#endif

typedef unsigned long long Flags;
enum { INVALID = 1, OUT_OF_MEMORY = 2, GRANULE = 1 << 16, MOST = 4096 };

// Memory lasts until its handle is released and it is unmapped.
static struct { size_t size; Address address; int held; } blocks[MOST];
static size_t count;
size_t used, capacity = SIZE_MAX, properties_size = sizeof(Properties), access_size = sizeof(Access);

static int valid(const Properties* p) {
  return p->type == PINNED && p->location.type == ON_DEVICE && !p->location.id &&
         !p->allocFlags.usage && !p->win32HandleMetaData;
}

static size_t mapped_at(Address address, size_t size) {
  for (size_t i = 1; i <= count; i++)
    if (blocks[i].address == address && blocks[i].size == size) return i;
  return 0;
}

API(GetAllocationGranularity)(size_t* granule, const Properties* p, Option option) {
  *granule = GRANULE;
  return valid(p) && option <= 1 ? 0 : INVALID;
}

API(AddressReserve)(Address* address, size_t size, size_t alignment, Address hint, Flags flags) {
  if (!size || size % GRANULE || alignment % GRANULE || hint || flags) return INVALID;
  *address = (Address)mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return 0;
}

API(AddressFree)(Address address, size_t size) { return -munmap((void*)address, size); }

API(Create)(Handle* handle, size_t size, const Properties* p, Flags flags) {
  if (!valid(p) || !size || size % GRANULE || flags) return INVALID;
  if (used + size > capacity || count + 1 == MOST) return OUT_OF_MEMORY;
  blocks[++count].size = size, blocks[count].held = 1, used += size;
  *handle = (Handle)count;
  return 0;
}

API(Map)(Address address, size_t size, size_t offset, Handle handle, Flags flags) {
  size_t i = (size_t)handle;
  if (offset || flags || !blocks[i].held || size != blocks[i].size) return INVALID;
  if (mapped_at(address, size)) return INVALID;
  blocks[i].address = address;
  return 0;
}

API(Release)(Handle handle) {
  size_t i = (size_t)handle;
  if (!blocks[i].held) return INVALID;
  blocks[i].held = 0;
  if (!blocks[i].address) used -= blocks[i].size;
  return 0;
}

API(SetAccess)(Address address, size_t size, const Access* access, size_t accesses) {
  if (!mapped_at(address, size) || accesses != 1) return INVALID;
  if (access->flags != READ_WRITE || access->location.type != ON_DEVICE) return INVALID;
  mprotect((void*)address, size, PROT_READ | PROT_WRITE);
  memset((void*)address, 0xFF, size);  // new memory holds anything, and these bytes are NaNs
  return 0;
}

API(Unmap)(Address address, size_t size) {
  size_t i = mapped_at(address, size);
  if (!i) return INVALID;
  blocks[i].address = 0;
  if (!blocks[i].held) used -= size;
  return -mprotect((void*)address, size, PROT_NONE);
}
