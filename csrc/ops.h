// The ops' signatures, and the per-element code that the CPU and CUDA kernels share.
// Every tensor is contiguous. dvla/ops/ validates the arguments, and holds the PyTorch reference of each op.
#pragma once
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace dvla {

struct BFloat16 {
  uint16_t bits;
};

HOST_DEVICE float load_float(float source) { return source; }

HOST_DEVICE float load_float(BFloat16 source) {
  const uint32_t bits = uint32_t(source.bits) << 16;
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

HOST_DEVICE void store_float(float& destination, float value) { destination = value; }

// Rounds to nearest, with ties to even.
HOST_DEVICE void store_float(BFloat16& destination, float value) {
  constexpr uint32_t QUIET_NAN = 0x7fc0;
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  const bool is_nan = value != value;
  const uint32_t rounding_bias = 0x7fff + ((bits >> 16) & 1);
  destination.bits = uint16_t(is_nan ? QUIET_NAN : (bits + rounding_bias) >> 16);
}

// A (batch_size, mask_count, height, width) tensor of bytes, each 0 or 1.
struct MaskView {
  const uint8_t* data;
  int64_t batch_size;
  int64_t mask_count;
  int64_t height;
  int64_t width;

  HOST_DEVICE int64_t pixel_count() const { return height * width; }

  HOST_DEVICE const uint8_t* get_mask(int64_t sample, int64_t mask_index) const {
    return data + (sample * mask_count + mask_index) * pixel_count();
  }

  // Returns whether any mask of `sample` has the pixel at row-major index `pixel` set.
  HOST_DEVICE bool is_set(int64_t sample, int64_t pixel) const {
    uint8_t bits = 0;
    for (int64_t mask_index = 0; mask_index < mask_count; ++mask_index) bits |= get_mask(sample, mask_index)[pixel];
    return bits;
  }
};

// The shape of (batch_size, token_count, width) tokens. Each sample starts with its masks' patches, in row-major order.
struct TokenShape {
  int64_t token_count;
  int64_t width;
  int64_t patch_size;    // in pixels
  int64_t row_count;     // of patches
  int64_t column_count;  // of patches

  HOST_DEVICE int64_t patch_area() const { return patch_size * patch_size; }
  HOST_DEVICE int64_t patch_count() const { return row_count * column_count; }

  // Returns the index of a token's first element.
  HOST_DEVICE int64_t get_token_offset(int64_t sample, int64_t token) const {
    return (sample * token_count + token) * width;
  }

  // Converts the index of a pixel in the patch of `token` to its index in a mask. Both are row-major.
  HOST_DEVICE int64_t get_mask_pixel(const MaskView& masks, int64_t token, int64_t patch_pixel) const {
    const int64_t y = token / column_count * patch_size + patch_pixel / patch_size;
    const int64_t x = token % column_count * patch_size + patch_pixel % patch_size;
    return y * masks.width + x;
  }
};

// Inclusive pixel bounds.
struct Box {
  int top;
  int left;
  int bottom;
  int right;

  // Returns the box that contains no pixel, which is the identity for a union.
  HOST_DEVICE static Box make_empty() { return {INT32_MAX, INT32_MAX, -1, -1}; }

  HOST_DEVICE bool is_on_outline(int y, int x, int line_width) const {
    if (y < top || y > bottom || x < left || x > right) return false;
    return (y - top < line_width) | (bottom - y < line_width) | (x - left < line_width) | (right - x < line_width);
  }
};

// Images are (batch_size, CHANNEL_COUNT, height, width) floats in [-1, 1].
constexpr int CHANNEL_COUNT = 3;

// Returns one channel of pure red.
HOST_DEVICE float get_outline_color(int channel) { return channel == 0 ? 1.f : -1.f; }

// Unless `is_kept`, blends `value` with gray 128 at an opacity of 0.8.
HOST_DEVICE float fade_pixel(float value, bool is_kept) {
  return is_kept ? value : 0.2f * value + float(0.8 * (128 / 127.5 - 1));
}

struct Stream {
  int device;
  uintptr_t handle;  // a cudaStream_t
};

// ExecutionContext selects the backend: the thread count (int) for the CPU, and a Stream for CUDA.
// T is float or BFloat16. `boxes` is a workspace with one element for each mask.
#define DVLA_DECLARE_OPS(ExecutionContext)                                                                       \
  template <class T>                                                                                             \
  void mask_embed(MaskView, TokenShape, const T* tokens, const float* weight, T* output, ExecutionContext);      \
  template <class T>                                                                                             \
  void mask_embed_backward(MaskView, TokenShape, const T* gradient, float* weight_gradient, ExecutionContext);   \
  void draw_boxes(MaskView, const float* images, int line_width, Box* boxes, float* output, ExecutionContext);   \
  void fade(MaskView, const float* images, const uint8_t* keep_mask, float* output, ExecutionContext);

#define DVLA_INSTANTIATE(T, ExecutionContext)                                                     \
  template void mask_embed(MaskView, TokenShape, const T*, const float*, T*, ExecutionContext);   \
  template void mask_embed_backward(MaskView, TokenShape, const T*, float*, ExecutionContext);

DVLA_DECLARE_OPS(int)
DVLA_DECLARE_OPS(Stream)

}  // namespace dvla
