// RAFT's float32 PCA, which is all of the arithmetic of cuml.PCA, behind two functions that ctypes can call.
// Arrays are column-major and on the GPU. Each function returns an error message, or an empty one.
#include <raft/core/handle.hpp>
#include <raft/linalg/pca.cuh>
#include <rmm/mr/cuda_async_memory_resource.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <string>

struct Sizes {
  size_t n_rows, n_columns, n_components;
};

struct Model {
  float *components, *variances, *ratios, *singular_values, *mean, *noise_variance;
};

namespace {

auto matrix(float* values, size_t n_rows, size_t n_columns) {
  return raft::make_device_matrix_view<float, size_t, raft::col_major>(values, n_rows, n_columns);
}

auto vector(float* values, size_t size) { return raft::make_device_vector_view<float, size_t>(values, size); }

// On CuPy's default stream. Scratch memory is pooled, which is kinder than cuML's default of cudaMalloc.
raft::handle_t* new_handle() {
  rmm::mr::set_current_device_resource(*new rmm::mr::cuda_async_memory_resource());
  return new raft::handle_t(cuda::stream_ref{cudaStream_t{}});
}

raft::handle_t& shared_handle() {
  static raft::handle_t* handle = new_handle();  // never deleted, since CUDA may shut down first
  return *handle;
}

template <class Work>
const char* message_of(Work work) {
  static std::string message;
  message.clear();
  try {
    raft::linalg::paramsPCA settings;
    settings.algorithm = raft::linalg::solver::COV_EIG_DQ;  // what svd_solver="auto" means in cuML
    work(shared_handle(), settings);
    shared_handle().sync_stream();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace

extern "C" const char* fit(float* rows, const Sizes* sizes, const Model* model) {
  const size_t n = sizes->n_rows, d = sizes->n_columns, k = sizes->n_components;
  return message_of([&](auto& handle, const auto& settings) {
    const bool signs_from_scores = false;
    raft::linalg::pca_fit(handle, settings, matrix(rows, n, d), matrix(model->components, k, d),
                          vector(model->variances, k), vector(model->ratios, k), vector(model->singular_values, k),
                          vector(model->mean, d), raft::make_device_scalar_view<float, size_t>(model->noise_variance),
                          signs_from_scores);
  });
}

extern "C" const char* transform(float* rows, const Sizes* sizes, const Model* model, float* scores) {
  const size_t n = sizes->n_rows, d = sizes->n_columns, k = sizes->n_components;
  return message_of([&](auto& handle, const auto& settings) {
    raft::linalg::pca_transform(handle, settings, matrix(rows, n, d), matrix(model->components, k, d),
                                vector(model->singular_values, k), vector(model->mean, d), matrix(scores, n, k));
  });
}
