// Every encoding that the kernels multiply with.
#pragma once

namespace colibri {
namespace {

constexpr Codec kCodecs[] = {
    codec<Float32>(), codec<Float16>(), codec<BFloat16>(), codec<Q8_0>(),      codec<Q4_0>(),  codec<Q5_0>(),
    codec<Q4_K>(),    codec<Q5_K>(),    codec<Q6_K>(),     codec<Q4_1>(),      codec<Q5_1>(),  codec<Q2_K>(),
    codec<Q3_K>(),    codec<IQ4_NL>(),  codec<IQ4_XS>(),   codec<MXFP4>(),     codec<IQ3_S>(), codec<IQ3_XXS>(),
    codec<IQ2_S>(),   codec<IQ2_XS>(),  codec<IQ2_XXS>(),  codec<IQ1_S>(),     codec<IQ1_M>(), codec<Float8>(),
    codec<F8_E4M3>(), codec<NVFP4>(),   codec<NVFP4_64>(), codec<NVFP4_256>(), codec<Q1_0>(),  codec<Q2_0>(),
    codec<TQ1_0>(),   codec<TQ2_0>(),
};

}  // namespace
}  // namespace colibri
