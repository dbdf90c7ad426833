// Instantiates one family's plain all-reduce kernels, and exports their names and the layout of
// their parameters. compile.py defines FUSION, ELEMENT, RANKS and FP32_ACC.

// Only host code logs, and without spdlog a bare include tree is enough and compiles sooner.
#define FLASHINFER_LOGGING_H_
#define FLASHINFER_LOG_TRACE(...)
#define FLASHINFER_LOG_DEBUG(...)
#define FLASHINFER_LOG_INFO(...)
#define FLASHINFER_LOG_WARN(...)
#define FLASHINFER_LOG_ERROR(...)
#define FLASHINFER_LOG_CRITICAL(...)

#include <array>
#include <cstddef>

#define EXPORT extern "C" __device__
#define KERNEL(name, ...) EXPORT void* pdsim_kernel_##name = (void*)__VA_ARGS__;
#define FIELD(name) \
  EXPORT unsigned pdsim_field_##name[] = {offsetof(Params, name), sizeof(Params::name)};

#if FUSION
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
using namespace flashinfer::trtllm_allreduce_fusion;
using Params = AllReduceFusionParams<ELEMENT>;
#define PLAIN AllReduceFusionPattern::kAllReduce, ELEMENT, RANKS, FP32_ACC
KERNEL(one_shot, allreduce_fusion_kernel_oneshot_lamport<PLAIN, true>)
KERNEL(one_shot_early_trigger, allreduce_fusion_kernel_oneshot_lamport<PLAIN, false>)
KERNEL(two_shot, allreduce_fusion_kernel_twoshot_sync<PLAIN>)
FIELD(nranks) FIELD(rank) FIELD(size) FIELD(hidden_dim) FIELD(workspace)
FIELD(allreduce_in) FIELD(allreduce_out) FIELD(use_oneshot) FIELD(trigger_completion_at_end)
#else
#include <flashinfer/comm/trtllm_mnnvl_allreduce.cuh>
using namespace flashinfer::trtllm_mnnvl_allreduce;
using Params = AllReduceKernelParams<ELEMENT>;
KERNEL(one_shot, oneshotAllreduceFusionKernel<RANKS, ELEMENT>)
KERNEL(two_shot, twoshotAllreduceKernel<RANKS, ELEMENT>)
FIELD(nRanks) FIELD(rank) FIELD(numTokens) FIELD(tokenDim) FIELD(inputPtrs) FIELD(mcastPtr)
FIELD(localBufferPtr) FIELD(bufferFlags) FIELD(shardPtr) FIELD(outputPtr)
#endif

EXPORT Params pdsim_defaults = {};
