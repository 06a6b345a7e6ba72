// CPU kernels. The results do not depend on the number of threads.
#include <algorithm>
#include <numeric>
#include <vector>

#include "ops.h"

// Compiles a function for several instruction sets, and selects one when the module loads.
// Its callees must be HOST_DEVICE, which forces inlining, to use the same instruction set.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

namespace dvla {
namespace {

using FloatVector = float __attribute__((vector_size(64), aligned(4), may_alias));
constexpr int64_t TILE_WIDTH = 64;  // the floats in four FloatVectors, which one pass keeps in registers

// Splits [0, count) into one range for each thread, and calls body(begin, end) on each.
// On Linux, these are torch's own OpenMP threads.
template <class Body>
void parallel_for(int64_t count, int thread_count, Body body) {
  const int64_t range_count = std::min<int64_t>(count, thread_count);
#pragma omp parallel for num_threads(thread_count) if (range_count > 1)
  for (int64_t i = 0; i < range_count; ++i) body(count * i / range_count, count * (i + 1) / range_count);
}

// Splits the flat range [begin, end) at sample boundaries, and calls body(sample, begin, end) with indices that are
// relative to each sample.
template <class Body>
HOST_DEVICE void for_each_sample(int64_t begin, int64_t end, int64_t sample_size, Body body) {
  for (int64_t sample = begin / sample_size; sample * sample_size < end; ++sample) {
    const int64_t offset = sample * sample_size;
    body(sample, std::max<int64_t>(begin - offset, 0), std::min(end - offset, sample_size));
  }
}

// ORs `pixel_count` pixels of each mask of `sample`, from `first_pixel` on, into `output`.
HOST_DEVICE void union_masks(MaskView masks, int64_t sample, int64_t first_pixel, int64_t pixel_count,
                             uint8_t* __restrict output) {
  for (int64_t mask_index = 0; mask_index < masks.mask_count; ++mask_index) {
    const uint8_t* source = masks.get_mask(sample, mask_index) + first_pixel;
    for (int64_t i = 0; i < pixel_count; ++i) output[i] |= source[i];
  }
}

// Lists the set pixels of one patch at a time, and caches the union of the masks over the current row of patches.
// For a patch that is mostly set it lists the clear pixels, which the caller subtracts from the sum over all pixels.
struct PatchRow {
  MaskView masks;
  TokenShape shape;
  std::vector<uint8_t> union_pixels;  // (patch_size, masks.width)
  std::vector<int> column_sums;       // of union_pixels
  int64_t cached_row = -1;            // sample * row_count + row

  // The results of read_patch.
  std::vector<int> pixel_indices;  // It has one spare element, which the branchless append may write.
  int64_t index_count = 0;
  bool is_inverted = false;  // whether pixel_indices lists the clear pixels

  PatchRow(MaskView masks, TokenShape shape)
      : masks(masks),
        shape(shape),
        union_pixels(shape.patch_size * masks.width),
        column_sums(masks.width),
        pixel_indices(shape.patch_area() + 1) {}

  HOST_DEVICE void load_row(int64_t sample, int64_t row) {
    if (cached_row == sample * shape.row_count + row) return;
    cached_row = sample * shape.row_count + row;
    const int64_t patch_size = shape.patch_size;
    const int64_t width = masks.width;
    uint8_t* __restrict pixels = union_pixels.data();
    int* __restrict sums = column_sums.data();
    std::fill_n(pixels, patch_size * width, 0);
    std::fill_n(sums, width, 0);
    union_masks(masks, sample, row * patch_size * width, patch_size * width, pixels);
    for (int64_t y = 0; y < patch_size; ++y) {
      for (int64_t x = 0; x < width; ++x) sums[x] += pixels[y * width + x];
    }
  }

  // Returns false for an empty patch. Otherwise it sets pixel_indices, index_count and is_inverted.
  HOST_DEVICE bool read_patch(int64_t sample, int64_t token) {
    load_row(sample, token / shape.column_count);
    const int64_t patch_size = shape.patch_size;
    const int64_t width = masks.width;
    const int64_t left = token % shape.column_count * patch_size;
    int64_t set_count = 0;
    for (int64_t x = 0; x < patch_size; ++x) set_count += column_sums[left + x];
    if (set_count == 0) return false;

    const bool lists_clear_pixels = 2 * set_count > shape.patch_area();
    const uint8_t* __restrict pixels = union_pixels.data() + left;
    int* __restrict indices = pixel_indices.data();
    int64_t count = 0;
    if (set_count < shape.patch_area()) {
      for (int64_t y = 0; y < patch_size; ++y) {
        for (int64_t x = 0; x < patch_size; ++x) {
          indices[count] = y * patch_size + x;
          count += (pixels[y * width + x] != 0) != lists_clear_pixels;
        }
      }
    }
    index_count = count;
    is_inverted = lists_clear_pixels;
    return true;
  }
};

// Writes to `output` (width) the sum of the rows of `weight` that `row_indices` (row_count) lists.
HOST_DEVICE void sum_rows(const float* weight, int64_t width, const int* row_indices, int64_t row_count,
                          float* __restrict output) {
  const int64_t tiled_width = width - width % TILE_WIDTH;
  for (int64_t column = 0; column < tiled_width; column += TILE_WIDTH) {
    FloatVector sum0 = {}, sum1 = {}, sum2 = {}, sum3 = {};
    for (int64_t i = 0; i < row_count; ++i) {
      const FloatVector* row = reinterpret_cast<const FloatVector*>(weight + row_indices[i] * width + column);
      sum0 += row[0];
      sum1 += row[1];
      sum2 += row[2];
      sum3 += row[3];
    }
    FloatVector* tile = reinterpret_cast<FloatVector*>(output + column);
    tile[0] = sum0;
    tile[1] = sum1;
    tile[2] = sum2;
    tile[3] = sum3;
  }
  if (tiled_width == width) return;
  std::fill(output + tiled_width, output + width, 0.f);
  for (int64_t i = 0; i < row_count; ++i) {
    const float* row = weight + row_indices[i] * width;
    for (int64_t column = tiled_width; column < width; ++column) output[column] += row[column];
  }
}

// Computes tokens [begin, end), counted across the batch.
template <class T>
VECTORIZED void embed_tokens(MaskView masks, TokenShape shape, const T* tokens, const float* weight, T* output,
                             int64_t begin, int64_t end) {
  const int64_t width = shape.width;
  PatchRow patches(masks, shape);
  std::vector<float> partial_embedding(width);
  std::vector<float> full_embedding;  // of a patch with every pixel set; computed on first use
  for (int64_t index = begin; index < end; ++index) {
    const int64_t sample = index / shape.token_count;
    const int64_t token = index % shape.token_count;
    const T* source = tokens + index * width;
    T* __restrict destination = output + index * width;
    if (token >= shape.patch_count() || !patches.read_patch(sample, token)) {
      memcpy(destination, source, width * sizeof(T));
      continue;
    }
    if (patches.is_inverted && full_embedding.empty()) {
      std::vector<int> all_pixels(shape.patch_area());
      std::iota(all_pixels.begin(), all_pixels.end(), 0);
      full_embedding.resize(width);
      sum_rows(weight, width, all_pixels.data(), all_pixels.size(), full_embedding.data());
    }
    const float* embedding = full_embedding.data();
    if (patches.index_count > 0) {
      float* __restrict sum = partial_embedding.data();
      sum_rows(weight, width, patches.pixel_indices.data(), patches.index_count, sum);
      if (patches.is_inverted) {
        for (int64_t column = 0; column < width; ++column) sum[column] = full_embedding[column] - sum[column];
      }
      embedding = sum;
    }
    for (int64_t column = 0; column < width; ++column) {
      store_float(destination[column], load_float(source[column]) + embedding[column]);
    }
  }
}

// Computes columns [begin, end) of the weight's gradient.
template <class T>
VECTORIZED void compute_weight_gradient(MaskView masks, TokenShape shape, const T* gradient, float* output,
                                        int64_t begin, int64_t end) {
  const int64_t width = end - begin;
  PatchRow patches(masks, shape);
  std::vector<float> workspace((shape.patch_area() + 2) * width);
  float* pixel_sums = workspace.data();                         // (patch_area, width)
  float* common_sum = pixel_sums + shape.patch_area() * width;  // of the inverted patches; added to every pixel
  float* increment = common_sum + width;
  for (int64_t sample = 0; sample < masks.batch_size; ++sample) {
    for (int64_t token = 0; token < shape.patch_count(); ++token) {
      if (!patches.read_patch(sample, token)) continue;
      const T* source = gradient + shape.get_token_offset(sample, token) + begin;
      const float sign = patches.is_inverted ? -1.f : 1.f;
      for (int64_t column = 0; column < width; ++column) increment[column] = sign * load_float(source[column]);
      if (patches.is_inverted) {
        for (int64_t column = 0; column < width; ++column) common_sum[column] -= increment[column];
      }
      for (int64_t i = 0; i < patches.index_count; ++i) {
        float* __restrict row = pixel_sums + patches.pixel_indices[i] * width;
        for (int64_t column = 0; column < width; ++column) row[column] += increment[column];
      }
    }
  }
  for (int64_t pixel = 0; pixel < shape.patch_area(); ++pixel) {
    float* row = output + pixel * shape.width + begin;
    for (int64_t column = 0; column < width; ++column) {
      row[column] = pixel_sums[pixel * width + column] + common_sum[column];
    }
  }
}

VECTORIZED Box compute_bounding_box(const uint8_t* mask, int height, int width) {
  Box box = Box::make_empty();
  std::vector<uint8_t> column_flags(width);
  uint8_t* __restrict is_column_set = column_flags.data();
  for (int y = 0; y < height; ++y) {
    const uint8_t* row = mask + int64_t(y) * width;
    if (!memchr(row, 1, width)) continue;
    box.top = std::min(box.top, y);
    box.bottom = y;
    for (int x = 0; x < width; ++x) is_column_set[x] |= row[x];
  }
  for (int x = 0; x < width; ++x) {
    if (!is_column_set[x]) continue;
    box.left = std::min(box.left, x);
    box.right = x;
  }
  return box;
}

// Draws the part of the outline of `box` that lies in rows [row_begin, row_end) of one channel.
void draw_outline(Box box, int line_width, int row_begin, int row_end, int64_t width, float color, float* channel) {
  for (int y = std::max(box.top, row_begin); y <= std::min(box.bottom, row_end - 1); ++y) {
    float* row = channel + y * width;
    int left = box.left;
    int right = box.right;
    for (; left <= right && box.is_on_outline(y, left, line_width); ++left) row[left] = color;
    for (; right > left && box.is_on_outline(y, right, line_width); --right) row[right] = color;
  }
}

// Computes pixels [begin, end) of one sample.
VECTORIZED void fade_pixels(MaskView masks, const float* images, const uint8_t* keep_mask, float* output,
                            int64_t sample, int64_t begin, int64_t end) {
  constexpr int64_t BLOCK_SIZE = 4096;  // in pixels
  uint8_t is_kept[BLOCK_SIZE];
  for (int64_t first_pixel = begin; first_pixel < end; first_pixel += BLOCK_SIZE) {
    const int64_t count = std::min(BLOCK_SIZE, end - first_pixel);
    memcpy(is_kept, keep_mask + sample * masks.pixel_count() + first_pixel, count);
    union_masks(masks, sample, first_pixel, count, is_kept);
    for (int channel = 0; channel < CHANNEL_COUNT; ++channel) {
      const int64_t offset = (sample * CHANNEL_COUNT + channel) * masks.pixel_count() + first_pixel;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) output[offset + i] = fade_pixel(images[offset + i], is_kept[i]);
    }
  }
}

}  // namespace

template <class T>
void mask_embed(MaskView masks, TokenShape shape, const T* tokens, const float* weight, T* output, int thread_count) {
  parallel_for(masks.batch_size * shape.token_count, thread_count,
               [=](int64_t begin, int64_t end) { embed_tokens(masks, shape, tokens, weight, output, begin, end); });
}

template <class T>
void mask_embed_backward(MaskView masks, TokenShape shape, const T* gradient, float* weight_gradient,
                         int thread_count) {
  const int64_t tile_count = (shape.width + TILE_WIDTH - 1) / TILE_WIDTH;
  parallel_for(tile_count, thread_count, [=](int64_t begin, int64_t end) {
    const int64_t column_end = std::min(end * TILE_WIDTH, shape.width);
    compute_weight_gradient(masks, shape, gradient, weight_gradient, begin * TILE_WIDTH, column_end);
  });
}

void draw_boxes(MaskView masks, const float* images, int line_width, Box* boxes, float* output, int thread_count) {
  parallel_for(masks.batch_size * masks.mask_count, thread_count, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      boxes[i] = compute_bounding_box(masks.get_mask(0, i), masks.height, masks.width);
    }
  });
  const auto draw_rows = [=](int64_t sample, int64_t row_begin, int64_t row_end) {
    for (int channel = 0; channel < CHANNEL_COUNT; ++channel) {
      const int64_t channel_offset = (sample * CHANNEL_COUNT + channel) * masks.pixel_count();
      const int64_t offset = channel_offset + row_begin * masks.width;
      memcpy(output + offset, images + offset, (row_end - row_begin) * masks.width * sizeof(float));
      const float color = get_outline_color(channel);
      for (int64_t mask_index = 0; mask_index < masks.mask_count; ++mask_index) {
        const Box box = boxes[sample * masks.mask_count + mask_index];
        draw_outline(box, line_width, row_begin, row_end, masks.width, color, output + channel_offset);
      }
    }
  };
  parallel_for(masks.batch_size * masks.height, thread_count,
               [=](int64_t begin, int64_t end) { for_each_sample(begin, end, masks.height, draw_rows); });
}

void fade(MaskView masks, const float* images, const uint8_t* keep_mask, float* output, int thread_count) {
  const auto fade_sample = [=](int64_t sample, int64_t begin, int64_t end) {
    fade_pixels(masks, images, keep_mask, output, sample, begin, end);
  };
  parallel_for(masks.batch_size * masks.pixel_count(), thread_count,
               [=](int64_t begin, int64_t end) { for_each_sample(begin, end, masks.pixel_count(), fade_sample); });
}

DVLA_INSTANTIATE(float, int)
DVLA_INSTANTIATE(BFloat16, int)

}  // namespace dvla
