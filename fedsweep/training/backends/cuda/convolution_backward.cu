// A convolution's backward passes. Of a pool's four outputs only the winner has a gradient, so
// gradients are stored for pooled outputs alone, each with its winner.
#pragma once
#include "convolution.cu"
#include "examples.cu"
#include "optimiser.cu"

// The gradients of the outputs of up to COUNT examples, in shared memory.
template <class L, int COUNT>
struct alignas(16) OutputGradients {
    float values[COUNT * L::OUTPUT_SIZE];
    Winner winners[COUNT * L::OUTPUT_SIZE];

    // Copies those of `count` examples from global memory. The caller must follow with a barrier.
    void fetch(const float* dy, const Winner* stored_winners, int first, int count) {
        constexpr int VECTOR = widest_vector(L::OUTPUT_SIZE);
        using Values = Floats<VECTOR>;
        using Winners = Bytes<VECTOR>;
        struct Loaded {
            Values values;
            Winners winners;
        };
        const auto* from_values = reinterpret_cast<const Values*>(dy + first * L::OUTPUT_SIZE);
        const auto* from_winners =
            reinterpret_cast<const Winners*>(stored_winners + first * L::OUTPUT_SIZE);
        for_each(
            count * (L::OUTPUT_SIZE / VECTOR),
            [&](int i) { return Loaded{from_values[i], from_winners[i]}; },
            [&](int i, Loaded loaded) {
                reinterpret_cast<Values*>(values)[i] = loaded.values;
                reinterpret_cast<Winners*>(winners)[i] = loaded.winners;
            });
    }

    // Reads the gradients of the four sums of the square (y, x) in channel o of example n.
    void read_square(float (&square)[4], int n, int o, int y, int x) const {
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
            const int row = L::POOL ? y : 2 * y + corner / 2;
            const int column = L::POOL ? x : 2 * x + corner % 2;
            const int i = ((n * L::OUTPUTS + o) * L::OUT_HEIGHT + row) * L::OUT_WIDTH + column;
            const bool inside = L::POOL || (row < L::OUT_HEIGHT && column < L::OUT_WIDTH);
            square[corner] = inside && winners[i] == (L::POOL ? corner : 0) ? values[i] : 0;
        }
    }
};

// Returns how many examples' images and gradients fit in shared memory beside `taken` bytes.
template <class L>
constexpr int room_for_examples(int taken) {
    return room_for<char[sizeof(Image<L>) + sizeof(OutputGradients<L, 1>)]>(taken);
}

// How convolution_input_gradient divides its work. A task is a strip of SPAN adjacent squares of
// outputs, and one input channel. It takes the kernels in BANDS bands of up to ROWS rows, so that
// the patch of pixels that a band reaches fits in registers.
template <class L>
struct Strip {
    using I = Image<L>;
    static constexpr int BANDS = ceil_div(L::KERNEL_HEIGHT, 3);
    static constexpr int ROWS = ceil_div(L::KERNEL_HEIGHT, BANDS);
    static constexpr int ACROSS = ceil_div(I::SQUARES_ACROSS, 5);
    static constexpr int SPAN = ceil_div(I::SQUARES_ACROSS, ACROSS);
    static constexpr int WIDTH = round_up(2 * SPAN + L::KERNEL_WIDTH - 1, 2);
    static constexpr int COUNT = I::SQUARES_DOWN * ACROSS;  // In one channel of one example.
    using Patch = float[ROWS + 1][WIDTH];

    static constexpr int rows_in(int band) { return smaller(ROWS, L::KERNEL_HEIGHT - band * ROWS); }

    int channel, example, y, x;  // The last two are those of its first square.

    // Adjacent tasks have the same channel, so that a warp's lanes read the same weights.
    Strip(unsigned task, unsigned examples)
        : channel(task / COUNT / examples), example(task / COUNT % examples),
          y(task % COUNT / ACROSS), x(task % ACROSS * SPAN) {}

    bool exists() const { return channel < L::INPUTS; }

    // Adds to the patch what the output channel o passes back through one band of its kernel.
    template <class Gradients>
    void add_output_channel(
        Patch& patch, int band, const float* kernel, const Gradients& gradients, int o) const {
        float weights[ROWS * L::KERNEL_WIDTH];
        read_vectors<4>(weights, kernel);
#pragma unroll
        for (int along = 0; along < SPAN; along++) {
            if (ACROSS > 1 && x + along >= I::SQUARES_ACROSS) break;
            float square[4];
            gradients.read_square(square, example, o, y, x + along);
#pragma unroll
            for (int i = 0; i < 4 * ROWS * L::KERNEL_WIDTH; i++) {
                const int corner = i % 4, tap = i / 4;
                const int ky = tap / L::KERNEL_WIDTH, kx = tap % L::KERNEL_WIDTH;
                if (ky < rows_in(band))
                    patch[ky + corner / 2][2 * along + kx + corner % 2] +=
                        square[corner] * weights[tap];
            }
        }
    }

    // Adds each thread's patch to its image. Patches overlap, so the block adds them in parts with
    // a barrier in between. That way no two threads write to the same pixel at once.
    void add_to_image(const Patch& patch, int band, I* images) const {
        constexpr int PART_WIDTH = ACROSS > 1 ? 2 * SPAN : WIDTH;
#pragma unroll
        for (int top = 0; top <= rows_in(band); top += 2)
#pragma unroll
            for (int left = 0; left < WIDTH; left += PART_WIDTH) {
#pragma unroll
                for (int i = 0; i < PART_WIDTH; i++) {
                    const int row = top + i % 2, column = left + i / 2 * 2;
                    if (!exists() || row > rows_in(band) || column >= WIDTH) continue;
                    if (ACROSS > 1 && 2 * x + column >= I::COLUMNS) continue;
                    auto& pair = reinterpret_cast<Floats<2>&>(
                        images[example].padded(channel, 2 * y + band * ROWS + row, 2 * x + column));
                    const Floats<2> sum = pair;
                    pair = {sum.at[0] + patch[row][column], sum.at[1] + patch[row][column + 1]};
                }
                __syncthreads();
            }
    }
};

// Computes dx, the gradient of the layer's input. A thread sums the gradient of one strip's patch
// in registers, and the block then adds the patches up in shared memory.
template <class L>
void convolution_input_gradient(
    int count, const float* model, const float* dy, const Winner* winners, float* dx) {
    using I = Image<L>;
    using S = Strip<L>;
    constexpr int TASKS = L::INPUTS * S::COUNT;  // For each example.
    constexpr int BAND_TAPS = S::ROWS * L::KERNEL_WIDTH;
    using Kernels = float[L::INPUTS][L::OUTPUTS][S::BANDS][round_up(BAND_TAPS, 4)];
    constexpr int ROOM = filling_rounds(room_for_examples<L>(sizeof(Kernels)), TASKS);
    struct Layout {
        Kernels kernels;
        I images[ROOM];
        OutputGradients<L, ROOM> gradients;
    };
    Layout& memory = shared<Layout>();

    for_each(
        L::OUTPUTS * L::INPUTS * L::TAPS, [&](unsigned i) { return model[L::WEIGHTS_AT + i]; },
        [&](unsigned i, float weight) {
            const unsigned o = i / (L::INPUTS * L::TAPS), c = i / L::TAPS % L::INPUTS;
            memory.kernels[c][o][i % L::TAPS / BAND_TAPS][i % L::TAPS % BAND_TAPS] = weight;
        });
    for_groups<ROOM>(count, [&](int first, int size) {
        clear(reinterpret_cast<float*>(memory.images), size * sizeof(I) / sizeof(float));
        memory.gradients.fetch(dy, winners, first, size);
        __syncthreads();
#pragma unroll 1
        for (int first_task = 0; first_task < size * TASKS; first_task += THREADS) {
            const S strip(first_task + thread(), size);
#pragma unroll
            for (int band = 0; band < S::BANDS; band++) {
                typename S::Patch patch = {};
#pragma unroll 1
                for (int o = 0; strip.exists() && o < L::OUTPUTS; o++) {
                    const float* kernel = memory.kernels[strip.channel][o][band];
                    strip.add_output_channel(patch, band, kernel, memory.gradients, o);
                }
                strip.add_to_image(patch, band, memory.images);
            }
        }
        using Vector = Floats<I::VECTOR>;
#pragma unroll 1
        for (int i = thread() * I::VECTOR; i < L::INPUT_SIZE; i += THREADS * I::VECTOR) {
            const Position<L> at(i);
            for (int n = 0; n < size; n++)
                reinterpret_cast<Vector&>(dx[(first + n) * L::INPUT_SIZE + i]) =
                    reinterpret_cast<Vector&>(memory.images[n].pixel(at.channel, at.y, at.x));
        }
        __syncthreads();
    });
}

// How convolution_update divides a layer's kernels among the threads. A task is the kernels of one
// output channel in a group of CHANNELS input channels, which is at most 75 weights. If there are
// fewer tasks than threads, SLICES threads share each task, and divide the pixels between them.
template <class L>
struct UpdateTasks {
    static constexpr int channels() {
        int channels = smaller(L::INPUTS, larger(1, smaller(4, 75 / L::TAPS)));
        while (L::INPUTS % channels) channels--;
        return channels;
    }
    static constexpr int CHANNELS = channels(), GROUPS = L::INPUTS / CHANNELS;
    static constexpr int COUNT = GROUPS * L::OUTPUTS, SLICES = larger(1, THREADS / COUNT);
};

// Adds up the slices of one kernel of each task in a fixed order, and takes the optimiser's step.
// The tasks start at number `first`, and the kernel is that of the group's input `channel`.
template <class L>
void step_kernels(
    const Optimiser& optimiser, int first, int channel, const float (&sums)[L::TAPS],
    float bias_sum) {
    using Tasks = UpdateTasks<L>;
    constexpr int SUMS = L::TAPS + 1, SLICES = Tasks::SLICES;
    float (&own)[SUMS] = shared<float[THREADS][SUMS]>()[thread()];
#pragma unroll
    for (int tap = 0; tap < L::TAPS; tap++) own[tap] = sums[tap];
    own[L::TAPS] = bias_sum;
    __syncthreads();
    // Every input channel has the biases' gradients. Only the first one's are used.
    const auto place = [=](unsigned i) {
        const int task = first + i / SUMS, tap = i % SUMS;
        const int c = task / L::OUTPUTS * Tasks::CHANNELS + channel, o = task % L::OUTPUTS;
        if (tap < L::TAPS) return L::WEIGHTS_AT + (o * L::INPUTS + c) * L::TAPS + tap;
        return L::BIAS && c == 0 ? L::BIASES_AT + o : -1;
    };
    for_each<1>(
        smaller(THREADS, Tasks::COUNT - first) * SUMS,
        [&](unsigned i) { return place(i) < 0 ? Optimiser::State{} : optimiser.load(place(i)); },
        [&](unsigned i, Optimiser::State state) {
            const unsigned task = i / SUMS;
            const unsigned owner = task / L::OUTPUTS * L::OUTPUTS * SLICES + task % L::OUTPUTS;
            float gradient = 0;
#pragma unroll 6
            for (int slice = 0; slice < SLICES; slice++)
                gradient += shared<float[THREADS][SUMS]>()[owner + slice * L::OUTPUTS][i % SUMS];
            if (place(i) >= 0) optimiser.step(place(i), state, gradient);
        });
    __syncthreads();
}

// A thread sums the gradients of one task's kernels and bias, over a slice of the examples' output
// pixels. For each of them it reads only the patch under the winner.
template <class L, class MakeOptimiser>
void convolution_update(
    int count, MakeOptimiser optimiser, const float* x, const float* dy, const Winner* winners) {
    using I = Image<L>;
    using Tasks = UpdateTasks<L>;
    constexpr int CHANNELS = Tasks::CHANNELS, SLICES = Tasks::SLICES;
    constexpr int PIXELS = L::OUT_HEIGHT * L::OUT_WIDTH, STRIDE = L::POOL ? 2 : 1;
    constexpr int ROOM = room_for_examples<L>(0);
    struct Layout {
        I images[ROOM];
        OutputGradients<L, ROOM> gradients;
    };
    Layout& memory = shared<Layout>();

#pragma unroll 1
    for (int first_task = 0; first_task < Tasks::COUNT; first_task += THREADS) {
        float sums[CHANNELS][L::TAPS] = {}, bias_sum = 0;
        clear_padding(memory.images);
        for_groups<ROOM>(count, [&](int first, int size) {
            memory.gradients.fetch(dy, winners, first, size);
            fetch_images(Stored{x}, first, size, memory.images);
            __syncthreads();
            // Adjacent lanes differ in the output channel, so they share a pixel's four patches.
            const unsigned task = first_task + thread();
            const int o = task % L::OUTPUTS, slice = task / L::OUTPUTS % SLICES;
            const int group = task / (L::OUTPUTS * SLICES);
            const int pixels = group < Tasks::GROUPS ? size * PIXELS : 0;
#pragma unroll 1
            for (unsigned i = slice; i < pixels; i += SLICES) {
                const unsigned n = i / PIXELS, pixel = i % PIXELS;
                const int output = (n * L::OUTPUTS + o) * PIXELS + pixel;
                const Winner winner = memory.gradients.winners[output];
                const float gradient = winner == SHUT_OFF ? 0 : memory.gradients.values[output];
                const float* patch = &memory.images[n].padded(
                    group * CHANNELS, pixel / L::OUT_WIDTH * STRIDE + winner / 2 % 2,
                    pixel % L::OUT_WIDTH * STRIDE + winner % 2);
#pragma unroll
                for (int j = 0; j < CHANNELS * L::TAPS; j++) {
                    const int c = j / L::TAPS, tap = j % L::TAPS;
                    const int ky = tap / L::KERNEL_WIDTH, kx = tap % L::KERNEL_WIDTH;
                    sums[c][tap] += gradient * patch[ky * I::LINE + c * I::COLUMNS + kx];
                }
                bias_sum += gradient;
            }
            __syncthreads();
        });
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
            step_kernels<L>(optimiser(), first_task, c, sums[c], bias_sum);
    }
}
