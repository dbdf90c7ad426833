// The few instructions that need PTX. Nothing is included, so NVRTC needs no CUDA headers.

typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(16) Packet {
  u32 word[4];
};

constexpr u32 WARP_THREADS = 32;

__device__ __forceinline__ Packet load_volatile(const Packet* address) {
  Packet p;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(p.word[0]), "=r"(p.word[1]), "=r"(p.word[2]), "=r"(p.word[3])
               : "l"(address)
               : "memory");
  return p;
}

__device__ __forceinline__ void store_volatile(Packet* address, const Packet& p) {
  asm volatile("st.volatile.global.v4.u32 [%4], {%0, %1, %2, %3};"
               :
               : "r"(p.word[0]), "r"(p.word[1]), "r"(p.word[2]), "r"(p.word[3]), "l"(address)
               : "memory");
}

__device__ __forceinline__ void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Programmatic dependent launch. Both do nothing unless the later kernel is launched with it.
__device__ __forceinline__ void await_previous_kernel_and_trigger_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Wall time, the same on every multiprocessor. It runs on while another process has the card.
__device__ __forceinline__ u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ __forceinline__ float fp16_to_float(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

__device__ __forceinline__ u32 float_to_fp16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ u32 float_to_bf16(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
