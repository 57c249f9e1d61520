// The gradient of a batch's mean loss with respect to the last layer's outputs.
#pragma once
#include "examples.cu"

// `table` is Loss.table in training/losses.py: a regression's targets, the class weights, or null.
template <class L>
void loss_gradient(int count, const Batch& batch, const float* table, const float* y, float* dy) {
    for (int n = thread(); n < count; n += THREADS) {
        const float* outputs = y + n * L::OUTPUTS;
        const int label = batch.label(n);
        const auto store = [&](int k, float gradient) {
            dy[n * L::OUTPUTS + k] = L::RELU && outputs[k] <= 0 ? 0 : gradient / count;
        };
        if constexpr (REGRESSION) {
            store(0, 2 * (outputs[0] - table[label]));
        } else {
            const float weight = table ? table[label] : 1;
            float top = outputs[0], sum = 0;
#pragma unroll 10
            for (int k = 0; k < L::OUTPUTS; k++) top = fmaxf(top, outputs[k]);
#pragma unroll 10
            for (int k = 0; k < L::OUTPUTS; k++) sum += expf(outputs[k] - top);
#pragma unroll 10
            for (int k = 0; k < L::OUTPUTS; k++)
                store(k, weight * (expf(outputs[k] - top) / sum - (k == label)));
        }
    }
    __syncthreads();
}
