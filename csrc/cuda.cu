// CUDA kernels. They allocate nothing and never synchronize with the host, so a CUDA graph can capture them.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "ops.h"

namespace dvla {
namespace {

constexpr int THREADS_PER_BLOCK = 256;

void throw_on_error(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("dvla CUDA kernel: ") + cudaGetErrorString(status));
}

unsigned get_block_count(int64_t thread_count) {
  return unsigned((thread_count + THREADS_PER_BLOCK - 1) / THREADS_PER_BLOCK);
}

// Launches `kernel` on the device of `stream`, and then restores the caller's current device.
template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 grid, size_t shared_bytes, Stream stream,
                   Arguments... arguments) {
  if (grid.x == 0 || grid.y == 0) return;
  int previous_device;
  throw_on_error(cudaGetDevice(&previous_device));
  if (previous_device != stream.device) throw_on_error(cudaSetDevice(stream.device));
  kernel<<<grid, THREADS_PER_BLOCK, shared_bytes, reinterpret_cast<cudaStream_t>(stream.handle)>>>(arguments...);
  const cudaError_t launch_status = cudaGetLastError();
  if (previous_device != stream.device) throw_on_error(cudaSetDevice(previous_device));
  throw_on_error(launch_status);
}

// One block for each token.
template <class T>
__global__ void embed_kernel(MaskView masks, TokenShape shape, const T* tokens, const float* weight, T* output) {
  extern __shared__ uint8_t is_pixel_set[];  // (patch_area)
  const int64_t sample = blockIdx.x / shape.token_count;
  const int64_t token = blockIdx.x % shape.token_count;
  const int patch_area = shape.patch_area();
  bool has_set_pixel = false;
  if (token < shape.patch_count()) {
    for (int pixel = threadIdx.x; pixel < patch_area; pixel += THREADS_PER_BLOCK) {
      const bool is_set = masks.is_set(sample, shape.get_mask_pixel(masks, token, pixel));
      is_pixel_set[pixel] = is_set;
      has_set_pixel |= is_set;
    }
  }
  has_set_pixel = __syncthreads_or(has_set_pixel);

  const int64_t offset = shape.get_token_offset(sample, token);
  for (int64_t column = threadIdx.x; column < shape.width; column += THREADS_PER_BLOCK) {
    if (!has_set_pixel) {
      output[offset + column] = tokens[offset + column];
      continue;
    }
    float sum = 0;
    for (int pixel = 0; pixel < patch_area; ++pixel) {
      if (is_pixel_set[pixel]) sum += weight[pixel * shape.width + column];
    }
    store_float(output[offset + column], load_float(tokens[offset + column]) + sum);
  }
}

// One thread for each element of the weight, so there are no atomics and each sum has a fixed order.
// blockIdx.x is the weight's row, which is a pixel of the patch.
template <class T>
__global__ void weight_gradient_kernel(MaskView masks, TokenShape shape, const T* gradient, float* output) {
  __shared__ int64_t token_offsets[THREADS_PER_BLOCK];  // -1 for a patch in which this block's pixel is clear
  const int64_t column = int64_t(blockIdx.y) * THREADS_PER_BLOCK + threadIdx.x;
  const int64_t total_patch_count = masks.batch_size * shape.patch_count();
  float sum = 0;
  for (int64_t first_patch = 0; first_patch < total_patch_count; first_patch += THREADS_PER_BLOCK) {
    const int64_t patch = first_patch + threadIdx.x;
    const int64_t sample = patch / shape.patch_count();
    const int64_t token = patch % shape.patch_count();
    const bool is_set =
        patch < total_patch_count && masks.is_set(sample, shape.get_mask_pixel(masks, token, blockIdx.x));
    token_offsets[threadIdx.x] = is_set ? shape.get_token_offset(sample, token) : -1;
    const bool is_any_set = __syncthreads_or(is_set);
    if (is_any_set && column < shape.width) {
      for (int i = 0; i < THREADS_PER_BLOCK; ++i) {
        if (token_offsets[i] >= 0) sum += load_float(gradient[token_offsets[i] + column]);
      }
    }
    __syncthreads();
  }
  if (column < shape.width) output[blockIdx.x * shape.width + column] = sum;
}

// One block for each mask.
__global__ void bounding_box_kernel(MaskView masks, Box* boxes) {
  __shared__ Box block_box;
  if (threadIdx.x == 0) block_box = Box::make_empty();
  __syncthreads();
  const uint8_t* mask = masks.get_mask(0, blockIdx.x);
  Box thread_box = Box::make_empty();
  for (int64_t pixel = threadIdx.x; pixel < masks.pixel_count(); pixel += THREADS_PER_BLOCK) {
    if (!mask[pixel]) continue;
    const int y = pixel / masks.width;
    const int x = pixel % masks.width;
    thread_box.top = min(thread_box.top, y);
    thread_box.left = min(thread_box.left, x);
    thread_box.bottom = max(thread_box.bottom, y);
    thread_box.right = max(thread_box.right, x);
  }
  atomicMin(&block_box.top, thread_box.top);
  atomicMin(&block_box.left, thread_box.left);
  atomicMax(&block_box.bottom, thread_box.bottom);
  atomicMax(&block_box.right, thread_box.right);
  __syncthreads();
  if (threadIdx.x == 0) boxes[blockIdx.x] = block_box;
}

// One thread for each pixel.
__global__ void draw_boxes_kernel(MaskView masks, const float* images, int line_width, const Box* boxes,
                                  float* output) {
  const int64_t index = int64_t(blockIdx.x) * THREADS_PER_BLOCK + threadIdx.x;
  const int64_t sample = index / masks.pixel_count();
  const int64_t pixel = index % masks.pixel_count();
  if (sample >= masks.batch_size) return;
  bool is_on_outline = false;
  for (int64_t mask_index = 0; mask_index < masks.mask_count; ++mask_index) {
    const Box& box = boxes[sample * masks.mask_count + mask_index];
    is_on_outline |= box.is_on_outline(pixel / masks.width, pixel % masks.width, line_width);
  }
  for (int channel = 0; channel < CHANNEL_COUNT; ++channel) {
    const int64_t offset = (sample * CHANNEL_COUNT + channel) * masks.pixel_count() + pixel;
    output[offset] = is_on_outline ? get_outline_color(channel) : images[offset];
  }
}

// One thread for each pixel.
__global__ void fade_kernel(MaskView masks, const float* images, const uint8_t* keep_mask, float* output) {
  const int64_t index = int64_t(blockIdx.x) * THREADS_PER_BLOCK + threadIdx.x;
  const int64_t sample = index / masks.pixel_count();
  const int64_t pixel = index % masks.pixel_count();
  if (sample >= masks.batch_size) return;
  const bool is_kept = keep_mask[index] || masks.is_set(sample, pixel);
  for (int channel = 0; channel < CHANNEL_COUNT; ++channel) {
    const int64_t offset = (sample * CHANNEL_COUNT + channel) * masks.pixel_count() + pixel;
    output[offset] = fade_pixel(images[offset], is_kept);
  }
}

}  // namespace

template <class T>
void mask_embed(MaskView masks, TokenShape shape, const T* tokens, const float* weight, T* output, Stream stream) {
  const unsigned block_count = unsigned(masks.batch_size * shape.token_count);
  launch_kernel(embed_kernel<T>, block_count, shape.patch_area(), stream, masks, shape, tokens, weight, output);
}

template <class T>
void mask_embed_backward(MaskView masks, TokenShape shape, const T* gradient, float* weight_gradient, Stream stream) {
  const dim3 grid(unsigned(shape.patch_area()), get_block_count(shape.width));
  launch_kernel(weight_gradient_kernel<T>, grid, 0, stream, masks, shape, gradient, weight_gradient);
}

void draw_boxes(MaskView masks, const float* images, int line_width, Box* boxes, float* output, Stream stream) {
  launch_kernel(bounding_box_kernel, unsigned(masks.batch_size * masks.mask_count), 0, stream, masks, boxes);
  const unsigned block_count = get_block_count(masks.batch_size * masks.pixel_count());
  launch_kernel(draw_boxes_kernel, block_count, 0, stream, masks, images, line_width, boxes, output);
}

void fade(MaskView masks, const float* images, const uint8_t* keep_mask, float* output, Stream stream) {
  const unsigned block_count = get_block_count(masks.batch_size * masks.pixel_count());
  launch_kernel(fade_kernel, block_count, 0, stream, masks, images, keep_mask, output);
}

DVLA_INSTANTIATE(float, Stream)
DVLA_INSTANTIATE(BFloat16, Stream)

}  // namespace dvla
