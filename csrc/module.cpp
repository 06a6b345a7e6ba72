// The Python module. It takes addresses and sizes, so it needs no torch to build or to load.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "ops.h"

namespace py = pybind11;
using namespace dvla;

namespace {

using Address = uintptr_t;
using MaskShape = std::array<int64_t, 4>;  // (batch_size, mask_count, height, width)

template <class T>
T* to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

MaskView make_mask_view(Address address, MaskShape shape) {
  return {to_pointer<uint8_t>(address), shape[0], shape[1], shape[2], shape[3]};
}

TokenShape make_token_shape(MaskView masks, int64_t token_count, int64_t width, int64_t patch_size) {
  return {token_count, width, patch_size, masks.height / patch_size, masks.width / patch_size};
}

template <class ExecutionContext>
void call_mask_embed(ExecutionContext context, Address mask_address, MaskShape mask_shape, int64_t token_count,
                     int64_t width, int64_t patch_size, bool is_bfloat16, Address tokens, Address weight,
                     Address output) {
  const MaskView masks = make_mask_view(mask_address, mask_shape);
  const TokenShape shape = make_token_shape(masks, token_count, width, patch_size);
  const float* weight_data = to_pointer<float>(weight);
  if (is_bfloat16) {
    mask_embed(masks, shape, to_pointer<BFloat16>(tokens), weight_data, to_pointer<BFloat16>(output), context);
  } else {
    mask_embed(masks, shape, to_pointer<float>(tokens), weight_data, to_pointer<float>(output), context);
  }
}

template <class ExecutionContext>
void call_mask_embed_backward(ExecutionContext context, Address mask_address, MaskShape mask_shape, int64_t token_count,
                              int64_t width, int64_t patch_size, bool is_bfloat16, Address gradient, Address output) {
  const MaskView masks = make_mask_view(mask_address, mask_shape);
  const TokenShape shape = make_token_shape(masks, token_count, width, patch_size);
  if (is_bfloat16) {
    mask_embed_backward(masks, shape, to_pointer<BFloat16>(gradient), to_pointer<float>(output), context);
  } else {
    mask_embed_backward(masks, shape, to_pointer<float>(gradient), to_pointer<float>(output), context);
  }
}

template <class ExecutionContext>
void call_draw_boxes(ExecutionContext context, Address mask_address, MaskShape mask_shape, Address images,
                     int line_width, Address boxes, Address output) {
  const MaskView masks = make_mask_view(mask_address, mask_shape);
  draw_boxes(masks, to_pointer<float>(images), line_width, to_pointer<Box>(boxes), to_pointer<float>(output), context);
}

template <class ExecutionContext>
void call_fade(ExecutionContext context, Address mask_address, MaskShape mask_shape, Address images, Address keep_mask,
               Address output) {
  const MaskView masks = make_mask_view(mask_address, mask_shape);
  fade(masks, to_pointer<float>(images), to_pointer<uint8_t>(keep_mask), to_pointer<float>(output), context);
}

template <class ExecutionContext>
void bind_ops(py::module_ module) {
  const auto release_gil = py::call_guard<py::gil_scoped_release>();
  module.def("mask_embed", &call_mask_embed<ExecutionContext>, release_gil);
  module.def("mask_embed_backward", &call_mask_embed_backward<ExecutionContext>, release_gil);
  module.def("draw_boxes", &call_draw_boxes<ExecutionContext>, release_gil);
  module.def("fade", &call_fade<ExecutionContext>, release_gil);
}

}  // namespace

PYBIND11_MODULE(dvla_native, module) {
  bind_ops<int>(module.def_submodule("cpu"));
#ifdef DVLA_CUDA
  auto cuda = module.def_submodule("cuda");
  py::class_<Stream>(cuda, "Stream").def(py::init<int, uintptr_t>());
  bind_ops<Stream>(cuda);
#endif
}
