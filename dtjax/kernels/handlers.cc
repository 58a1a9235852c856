// The kernels, as handlers of XLA's foreign function interface. `library.py` compiles this file.

#include "attention.h"
#include "product.h"

namespace dtjax {

template <class T>
T argument(const ffi::RemainingArgs& arguments, size_t index) {
  return arguments.get<T>(index).value();
}

Inputs inputs_of(const ffi::RemainingArgs& all) {
  using Floats3 = ffi::BufferR3<ffi::F32>;
  return {argument<Floats4>(all, 0), argument<Floats3>(all, 1), argument<Floats3>(all, 2),
          argument<Floats5>(all, 3), argument<Floats5>(all, 4), argument<Labels>(all, 5),
          argument<Labels>(all, 6),  argument<Labels>(all, 7),
          argument<ffi::BufferR1<ffi::S32>>(all, 8)};
}

ffi::Error forward(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::Result<Floats4> outputs) {
  return attend(pool, inputs_of(inputs), outputs->typed_data());
}

ffi::Error backward(ffi::ThreadPool pool, Floats4 d_outputs, ffi::RemainingArgs inputs,
                    ffi::Result<Floats4> d_queries, ffi::Result<Floats4> d_keys,
                    ffi::Result<Floats4> d_values) {
  return attend_backward(pool, inputs_of(inputs), d_outputs.typed_data(), d_queries->typed_data(),
                         *d_keys, *d_values);
}

extern "C" int dtjax_panel_width() { return kPanel; }
extern "C" int dtjax_has_pairs() { return DTJAX_HAS_PAIRS; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(dtjax_product, product,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attr<bool>("is_transposed")
                                  .Attr<bool>("may_round"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    dtjax_attend, forward, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().Ret<Floats4>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(dtjax_attend_backward, backward,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats4>()
                                  .RemainingArgs()
                                  .Ret<Floats4>()
                                  .Ret<Floats4>()
                                  .Ret<Floats4>());

}  // namespace dtjax
