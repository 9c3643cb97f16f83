// Reads a torch.Tensor into an mmk::Tensor through DLPack's C interface, which needs no torch header.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

#include "kernels.h"

namespace mmk::dlpack {

// The layouts of DLTensor and DLPackExchangeAPI, fixed for major version 1.
struct View {
  char* data;
  int32_t device_type, device_id, dims;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* owning_functions[3];
  int (*view)(void* object, View* out);
};

inline const Exchange* exchange;

inline void connect(const pybind11::capsule& capsule) {
  exchange = capsule.get_pointer<Exchange>();
  while (exchange && exchange->major != 1) exchange = exchange->older;
  if (!exchange || !exchange->view) throw pybind11::import_error("torch does not offer version 1 of DLPack");
}

inline View view_of(pybind11::handle tensor) {
  View view;
  if (exchange->view(tensor.ptr(), &view) != 0) throw pybind11::error_already_set();
  return view;
}

inline DType dtype_of(const View& view) {
  constexpr int kFloat = 2, kBrainFloat = 4;
  if (view.type_code == kFloat && view.bits == 32) return DType::kFloat32;
  if (view.type_code == kFloat && view.bits == 16) return DType::kFloat16;
  return view.type_code == kBrainFloat ? DType::kBFloat16 : DType::kOther;
}

inline pybind11::object call(pybind11::handle object, PyObject* method) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method);
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// FSDP and offloading free a tensor's storage and leave its shape.
inline void check_storage(pybind11::handle tensor, const View& view) {
  static PyObject *const storage = PyUnicode_InternFromString("untyped_storage"),
                         *const nbytes = PyUnicode_InternFromString("nbytes"),
                         *const offset = PyUnicode_InternFromString("storage_offset");
  if (std::count(view.sizes, view.sizes + view.dims, 0)) return;
  auto last = call(tensor, offset).cast<int64_t>();
  for (int i = 0; i < view.dims; ++i) last += (view.sizes[i] - 1) * view.strides[i];
  if (last >= call(call(tensor, storage), nbytes).cast<int64_t>() / (view.bits / 8)) {
    throw pybind11::value_error("a tensor's storage was freed or shrunk, and no longer holds it");
  }
}

// False if the strides do not allow `layout`.
inline bool arrange(const View& view, Layout layout, Tensor& tensor) {
  const int last = view.dims - 1;
  tensor = {view.data + view.byte_offset, dtype_of(view)};
  const bool dense = view.strides[last] == 1 || view.sizes[last] <= 1;
  if (layout == Layout::kAsGiven || view.dims == 2) {
    std::copy_n(view.sizes, view.dims, tensor.size);
    std::copy_n(view.strides, view.dims, tensor.stride);
    if (dense) tensor.stride[last] = 1;
    return dense || (layout == Layout::kMatrix && view.strides[0] == 1);
  }
  tensor.size[0] = tensor.stride[1] = 1;
  tensor.size[1] = view.sizes[last];
  for (int i = last - 1; i >= 0; tensor.size[0] *= view.sizes[i--]) {
    if (tensor.size[0] == 1) tensor.stride[0] = view.strides[i];
    if (view.sizes[i] != 1 && view.strides[i] != tensor.size[0] * tensor.stride[0]) return false;
  }
  return dense;
}

}  // namespace mmk::dlpack

// None or a tensor. An input whose strides do not fit is copied.
template <mmk::Layout kLayout, bool kIsOutput>
struct pybind11::detail::type_caster<mmk::Argument<kLayout, kIsOutput>> {
  using Value = mmk::Argument<kLayout, kIsOutput>;
  PYBIND11_TYPE_CASTER(Value, const_name("Tensor | None"));

  bool load(handle source, bool) {
    using namespace mmk::dlpack;
    if (source.is_none()) return true;
    const View view = view_of(source);
    if (view.dims < 1 || (kLayout == mmk::Layout::kAsGiven && view.dims > static_cast<int>(std::size(value.size))))
      return false;
    if (kIsOutput) return arrange(view, kLayout, value);
    check_storage(source, view);
    if (arrange(view, kLayout, value)) return true;
    const object copy = source.attr("contiguous")();
    loader_life_support::add_patient(copy);
    arrange(view_of(copy), kLayout, value);
    return true;
  }
};
