// The forward pass of a convolution, with its bias, 2×2 max-pooling and ReLU, all in registers.
//
// The convolution's outputs are taken in squares of 2×2, whether or not they are pooled.
#pragma once
#include "block.cu"

// Training keeps a byte for each output: which corner of its square won the pool, counted row by
// row from 0, or that ReLU shut it off.
using Winner = unsigned char;
constexpr Winner SHUT_OFF = 4;

// One example's input to the layer L in shared memory, with its padding.
template <class L>
struct alignas(16) Image {
    static constexpr int SQUARES_DOWN = L::POOL ? L::OUT_HEIGHT : ceil_div(L::OUT_HEIGHT, 2);
    static constexpr int SQUARES_ACROSS = L::POOL ? L::OUT_WIDTH : ceil_div(L::OUT_WIDTH, 2);
    // In the forward pass a thread has up to 64 sums: SPAN adjacent squares in CHANNELS channels.
    static constexpr int CHANNEL_GROUPS = ceil_div(L::OUTPUTS, 16);
    static constexpr int CHANNELS = ceil_div(L::OUTPUTS, CHANNEL_GROUPS);
    static constexpr int SPAN = CHANNELS <= 8 ? 2 : 1;

    static constexpr int ROWS = larger(L::TOP + L::HEIGHT, 2 * SQUARES_DOWN + L::KERNEL_HEIGHT - 1);
    static constexpr int COLUMNS = round_up(
        larger(L::LEFT + L::WIDTH, 2 * round_up(SQUARES_ACROSS, SPAN) + L::KERNEL_WIDTH - 1),
        2 * SPAN);
    // A pixel and the one below it must lie in different banks, since lanes read both at once.
    static constexpr int LINE = L::INPUTS * COLUMNS + (L::INPUTS * COLUMNS % 32 ? 0 : 16);
    // So many adjacent pixels can be copied at once.
    static constexpr int VECTOR = widest_vector(L::WIDTH, L::LEFT, COLUMNS);

    float lines[ROWS][LINE];

    float& padded(int channel, int y, int x) { return lines[y][channel * COLUMNS + x]; }
    float& pixel(int channel, int y, int x) { return padded(channel, L::TOP + y, L::LEFT + x); }
};

// Fetching writes only the pixels, so the padding is cleared once for all groups of examples.
template <class L, int COUNT>
void clear_padding(Image<L> (&images)[COUNT]) {
    if constexpr (L::PADDED) {
        clear(reinterpret_cast<float*>(images), sizeof(images) / sizeof(float));
        __syncthreads();
    }
}

template <class L, class Source>
void fetch_images(const Source& source, int first, int count, Image<L>* images) {
    const auto place = [=](int n, int c, int y, int x) -> float& {
        return images[n].pixel(c, y, x);
    };
    source.template fetch<L, Image<L>::VECTOR>(first, count, place);
}

// Adds one input channel's products to a thread's sums. A row of the kernels holds, column by
// column, the weights of all of the thread's output channels.
template <class L, class Kernels, int CHANNELS, int WIDTH>
void add_channel(float (&sums)[CHANNELS][2][WIDTH], const Kernels& kernels, const float* corner) {
    float patch[L::KERNEL_HEIGHT + 1][WIDTH + L::KERNEL_WIDTH - 1];
    read_vectors<WIDTH>(patch[0], corner);
#pragma unroll
    for (int ky = 0; ky < L::KERNEL_HEIGHT; ky++) {
        float weights[L::KERNEL_WIDTH * CHANNELS];
        read_vectors<WIDTH>(patch[ky + 1], corner + (ky + 1) * Image<L>::LINE);
        read_vectors<4>(weights, kernels[ky]);
#pragma unroll
        for (int w = 0; w < L::KERNEL_WIDTH * CHANNELS; w++)
#pragma unroll
            for (int i = 0; i < 2 * WIDTH; i++) {
                const int dy = i / WIDTH, dx = i % WIDTH;
                sums[w % CHANNELS][dy][dx] += weights[w] * patch[ky + dy][w / CHANNELS + dx];
            }
    }
}

// Pools a square of sums if the layer pools, adds the bias, applies any ReLU and stores the result.
// Which corner won the pool is stored only in training.
template <class L, bool TRAINING>
void finish_square(
    const float (&square)[4], float bias, int y, int x, float* outputs, Winner* winners) {
    const auto finish = [&](int row, int column, float sum, Winner winner) {
        if (row >= L::OUT_HEIGHT || column >= L::OUT_WIDTH) return;
        sum += bias;
        outputs[row * L::OUT_WIDTH + column] = L::RELU ? relu(sum) : sum;
        if (TRAINING)
            winners[row * L::OUT_WIDTH + column] = L::RELU && sum <= 0 ? SHUT_OFF : winner;
    };
    if constexpr (L::POOL) {
        float best = square[0];
        Winner winner = 0;
#pragma unroll
        for (int corner = 1; corner < 4; corner++)
            if (square[corner] > best) best = square[corner], winner = corner;
        finish(y, x, best, winner);
    } else {
#pragma unroll
        for (int corner = 0; corner < 4; corner++)
            finish(2 * y + corner / 2, 2 * x + corner % 2, square[corner], 0);
    }
}

template <class L, bool TRAINING, class Source>
void convolution_forward(
    int count, const float* model, const Source& source, float* outputs, Winner* winners) {
    using I = Image<L>;
    constexpr int CHANNELS = I::CHANNELS, GROUPS = I::CHANNEL_GROUPS, SPAN = I::SPAN;
    constexpr int STRIPS = ceil_div(I::SQUARES_ACROSS, SPAN);
    constexpr int TASKS = GROUPS * I::SQUARES_DOWN * STRIPS;
    struct alignas(16) Weights {
        float kernels[GROUPS][L::INPUTS][L::KERNEL_HEIGHT][round_up(L::KERNEL_WIDTH * CHANNELS, 4)];
        float biases[GROUPS * CHANNELS];
    };
    constexpr int ROOM = room_for<I>(sizeof(Weights));
    struct Layout {
        Weights weights;
        I images[ROOM];
    };
    Weights& weights = shared<Layout>().weights;
    auto& images = shared<Layout>().images;

    clear_padding(images);
    for_each(
        L::OUTPUTS * L::INPUTS * L::TAPS, [&](unsigned i) { return model[L::WEIGHTS_AT + i]; },
        [&](unsigned i, float weight) {
            const unsigned o = i / (L::INPUTS * L::TAPS), c = i / L::TAPS % L::INPUTS;
            const unsigned ky = i % L::TAPS / L::KERNEL_WIDTH, kx = i % L::KERNEL_WIDTH;
            weights.kernels[o / CHANNELS][c][ky][kx * CHANNELS + o % CHANNELS] = weight;
        });
    for (int o = thread(); o < L::OUTPUTS; o += THREADS)
        weights.biases[o] = L::BIAS ? model[L::BIASES_AT + o] : 0;

    for_groups<ROOM>(count, [&](int first, int size) {
        fetch_images(source, first, size, images);
        __syncthreads();
#pragma unroll 1
        for (unsigned task = thread(); task < size * TASKS; task += THREADS) {
            const int n = task / TASKS, group = task / (I::SQUARES_DOWN * STRIPS) % GROUPS;
            const int y = task / STRIPS % I::SQUARES_DOWN, x = task % STRIPS * SPAN;
            float sums[CHANNELS][2][2 * SPAN] = {};
            // afresh keeps this a loop even for one input channel. Without a loop, the compiler
            // would hold all weights in registers for the next task.
#pragma unroll 1
            for (int c = 0; c < afresh(L::INPUTS); c++)
                add_channel<L>(sums, weights.kernels[group][c], &images[n].padded(c, 2 * y, 2 * x));
#pragma unroll
            for (int i = 0; i < CHANNELS * SPAN; i++) {
                const int o = group * CHANNELS + i / SPAN, dx = i % SPAN * 2;
                if (o >= L::OUTPUTS) continue;
                const int plane = ((first + n) * L::OUTPUTS + o) * L::OUT_HEIGHT * L::OUT_WIDTH;
                const auto& own = sums[i / SPAN];
                const float square[4] = {own[0][dx], own[0][dx + 1], own[1][dx], own[1][dx + 1]};
                finish_square<L, TRAINING>(
                    square, weights.biases[o], y, x + i % SPAN, outputs + plane, winners + plane);
            }
        }
        __syncthreads();
    });
}
