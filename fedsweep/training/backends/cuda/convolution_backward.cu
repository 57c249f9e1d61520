// A convolution's backward passes. Of a pool's four outputs only the winner has a gradient, so
// gradients are stored for pooled outputs alone, each with its winner.
#pragma once
#include "convolution.cu"
#include "examples.cu"
#include "optimiser.cu"

// What the backward passes hold of one example in shared memory, beside its Image.
template <class L>
struct OutputGradient {
    float values[L::OUTPUT_SIZE];  // Zero where ReLU shut the output off.
    Winner winners[L::OUTPUT_SIZE];

    // The gradients of the four sums of the square (y, x) in channel o.
    void read_square(float (&square)[4], int o, int y, int x) const {
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
            const int row = L::POOL ? y : 2 * y + corner / 2;
            const int column = L::POOL ? x : 2 * x + corner % 2;
            const int i = (o * L::OUT_HEIGHT + row) * L::OUT_WIDTH + column;
            const bool has_one =
                L::POOL ? winners[i] == corner : row < L::OUT_HEIGHT && column < L::OUT_WIDTH;
            square[corner] = has_one ? values[i] : 0;
        }
    }
};

template <class L>
void fetch_gradients(
    const float* dy, const Winner* winners, int first, int count, OutputGradient<L>* into) {
    struct Output {
        float gradient;
        int winner;
    };
#pragma unroll 1
    for (int i = thread(); i < L::OUTPUT_SIZE; i += THREADS) {
        const auto place = [=](int n) { return (first + n) * L::OUTPUT_SIZE + i; };
        pipeline<8>(
            count, [&](int n) { return Output{dy[place(n)], winners[place(n)]}; },
            [&](int n, Output output) {
                into[n].values[i] = output.winner == SHUT_OFF ? 0 : output.gradient;
                into[n].winners[i] = output.winner & 3;
            });
    }
}

// A thread sums the gradient of the patch of one input channel that one square of outputs read.
// Patches overlap, so the block then adds them to the image 2×2 pixels at a time, with a barrier
// in between. That way no two threads write to the same pixel at once.
template <class L>
void convolution_input_gradient(
    int count, const float* model, const float* dy, const Winner* winners, float* dx) {
    using I = Image<L>;
    constexpr int SQUARES = I::SQUARES_DOWN * I::SQUARES_ACROSS;
    constexpr int HEIGHT = L::KERNEL_HEIGHT + 1, WIDTH = L::KERNEL_WIDTH + 1;
    using Kernels = float[L::INPUTS][L::OUTPUTS][round_up(L::TAPS, 4)];
    constexpr int ROOM = room_for<char[sizeof(I) + sizeof(OutputGradient<L>)]>(sizeof(Kernels));
    struct Layout {
        Kernels kernels;
        I images[ROOM];
        OutputGradient<L> gradients[ROOM];
    };
    Layout& memory = shared<Layout>();

    for_each(
        L::OUTPUTS * L::INPUTS * L::TAPS, [&](unsigned i) { return model[L::WEIGHTS_AT + i]; },
        [&](unsigned i, float weight) {
            const unsigned o = i / (L::INPUTS * L::TAPS), c = i / L::TAPS % L::INPUTS;
            memory.kernels[c][o][i % L::TAPS] = weight;
        });
    for_groups<ROOM>(count, [&](int first, int size) {
        clear(reinterpret_cast<float*>(memory.images), size * sizeof(I) / sizeof(float));
        fetch_gradients(dy, winners, first, size, memory.gradients);
        __syncthreads();
#pragma unroll 1
        for (unsigned first_task = 0; first_task < L::INPUTS * size * SQUARES;
             first_task += THREADS) {
            const unsigned task = first_task + thread();
            const int c = task / SQUARES / size, n = task / SQUARES % size;
            const int y = task % SQUARES / I::SQUARES_ACROSS, x = task % I::SQUARES_ACROSS;
            const bool working = c < L::INPUTS;
            float patch[HEIGHT][WIDTH] = {};
#pragma unroll 2
            for (int o = 0; working && o < L::OUTPUTS; o++) {
                float square[4], weights[L::TAPS];
                memory.gradients[n].read_square(square, o, y, x);
                read_vectors<4>(weights, memory.kernels[c][o]);
#pragma unroll
                for (int i = 0; i < 4 * L::TAPS; i++) {
                    const int corner = i / L::TAPS, tap = i % L::TAPS;
                    const int ky = tap / L::KERNEL_WIDTH, kx = tap % L::KERNEL_WIDTH;
                    patch[ky + corner / 2][kx + corner % 2] += square[corner] * weights[tap];
                }
            }
#pragma unroll
            for (int top = 0; top < HEIGHT; top += 2)
#pragma unroll
                for (int left = 0; left < WIDTH; left += 2) {
#pragma unroll
                    for (int corner = 0; corner < 4; corner++) {
                        const int row = top + corner / 2, column = left + corner % 2;
                        if (working && row < HEIGHT && column < WIDTH)
                            memory.images[n].padded(c, 2 * y + row, 2 * x + column) +=
                                patch[row][column];
                    }
                    __syncthreads();
                }
        }
#pragma unroll 1
        for (int i = thread(); i < L::INPUT_SIZE; i += THREADS) {
            const Position<L> at(i);
            for (int n = 0; n < size; n++)
                dx[(first + n) * L::INPUT_SIZE + i] =
                    memory.images[n].pixel(at.channel, at.y, at.x);
        }
        __syncthreads();
    });
}

// Adds up the slices of each kernel's sums in a fixed order, and takes the optimiser's step. The
// kernels start at number `first`, and the threads are laid out as in convolution_update.
template <class L, int SLICES, int SUMS>
void step_kernels(const Optimiser& optimiser, int first, const float (&sums)[SUMS]) {
    float (&own)[SUMS] = shared<float[THREADS][SUMS]>()[thread()];
#pragma unroll
    for (int i = 0; i < SUMS; i++) own[i] = sums[i];
    __syncthreads();
    // Every input channel has summed the biases' gradients. Only the first one's are used.
    const auto place = [=](unsigned i) {
        const int kernel = first + i / SUMS, tap = i % SUMS;
        const int c = kernel / L::OUTPUTS, o = kernel % L::OUTPUTS;
        if (tap < L::TAPS) return L::WEIGHTS_AT + (o * L::INPUTS + c) * L::TAPS + tap;
        return L::BIAS && c == 0 ? L::BIASES_AT + o : -1;
    };
    for_each(
        smaller(THREADS, L::INPUTS * L::OUTPUTS - first) * SUMS,
        [&](unsigned i) { return place(i) < 0 ? Optimiser::State{} : optimiser.load(place(i)); },
        [&](unsigned i, Optimiser::State state) {
            const unsigned kernel = i / SUMS;
            const unsigned owner = kernel / L::OUTPUTS * L::OUTPUTS * SLICES + kernel % L::OUTPUTS;
            float gradient = 0;
#pragma unroll 6
            for (int slice = 0; slice < SLICES; slice++)
                gradient += shared<float[THREADS][SUMS]>()[owner + slice * L::OUTPUTS][i % SUMS];
            if (place(i) >= 0) optimiser.step(place(i), state, gradient);
        });
    __syncthreads();
}

// A thread sums the gradient of one kernel (an input and an output channel) and of its bias, over
// a slice of the output's pixels. For each of them it reads only the patch under the winner.
template <class L, class Source>
void convolution_update(
    int count, const Optimiser& optimiser, const Source& source, const float* dy,
    const Winner* winners) {
    using I = Image<L>;
    constexpr int KERNELS = L::INPUTS * L::OUTPUTS, SLICES = larger(1, THREADS / KERNELS);
    constexpr int PIXELS = L::OUT_HEIGHT * L::OUT_WIDTH, STRIDE = L::POOL ? 2 : 1;
    constexpr int ROOM = room_for<char[sizeof(I) + sizeof(OutputGradient<L>)]>(0);
    struct Layout {
        I images[ROOM];
        OutputGradient<L> gradients[ROOM];
    };
    Layout& memory = shared<Layout>();

#pragma unroll 1
    for (int first_task = 0; first_task < KERNELS; first_task += THREADS) {
        // Adjacent lanes differ in the output channel, so they read at most four patches at once.
        const unsigned task = first_task + thread();
        const int o = task % L::OUTPUTS, slice = task / L::OUTPUTS % SLICES;
        const int c = task / (L::OUTPUTS * SLICES);
        float sums[L::TAPS + 1] = {};
        clear_padding(memory.images);
        for_groups<ROOM>(count, [&](int first, int size) {
            fetch_gradients(dy, winners, first, size, memory.gradients);
            fetch_images(source, first, size, memory.images);
            __syncthreads();
#pragma unroll 1
            for (unsigned pixel = slice; c < L::INPUTS && pixel < PIXELS; pixel += SLICES) {
                const int y = pixel / L::OUT_WIDTH * STRIDE, x = pixel % L::OUT_WIDTH * STRIDE;
#pragma unroll 2
                for (int n = 0; n < size; n++) {
                    const float gradient = memory.gradients[n].values[o * PIXELS + pixel];
                    const Winner winner = memory.gradients[n].winners[o * PIXELS + pixel];
                    const float* patch =
                        &memory.images[n].padded(c, y + winner / 2, x + winner % 2);
#pragma unroll
                    for (int tap = 0; tap < L::TAPS; tap++) {
                        const int ky = tap / L::KERNEL_WIDTH, kx = tap % L::KERNEL_WIDTH;
                        sums[tap] += gradient * patch[ky * I::LINE + kx];
                    }
                    sums[L::TAPS] += gradient;
                }
            }
            __syncthreads();
        });
        step_kernels<L, SLICES>(optimiser, first_task, sums);
    }
}
