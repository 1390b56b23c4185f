gradweld_library(gradweld_kernels
  SOURCES kernels/kernels.cc kernels/cpu/combine.cc kernels/cpu/cpu_kernels.cc
  PUBLIC gradweld_collective gradweld_device PRIVATE hwy::hwy)
set_source_files_properties(kernels/cpu/combine.cc kernels/cpu/cpu_kernels.cc
  PROPERTIES COMPILE_OPTIONS -O3)
if(GRADWELD_HAS_CUDA)
  target_sources(gradweld_kernels PRIVATE kernels/cuda/combine.cu kernels/cuda/cuda_kernels.cc kernels/cuda/sum.cu
                 kernels/cuda/table_uploader.cc kernels/cuda/update.cu)
endif()

gradweld_library(gradweld_worker
  SOURCES collectives/fusion.cc collectives/fusion_statistics.cc collectives/inline_run.cc
          collectives/lead.cc collectives/listing.cc collectives/matcher.cc collectives/relay.cc
          collectives/scheduler.cc collectives/sequencer.cc collectives/signatures.cc
          engine/agreement.cc engine/engine.cc engine/execution.cc engine/hosted_job.cc
          engine/kept_sums.cc engine/lane.cc engine/rank_links.cc engine/state_transfer.cc engine/workbench.cc
          state/shard_store.cc service/worker.cc streams/assignments.cc streams/report.cc
  PUBLIC gradweld_kernels gradweld_rpc gradweld_telemetry absl::btree)
