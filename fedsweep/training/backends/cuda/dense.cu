// A dense layer's three passes: its outputs, the gradient of its input, and the update of its
// weights. All three use one tiled matrix product.
#pragma once
#include "block.cu"
#include "optimiser.cu"

// A block computes TILE_ROWS × TILE_COLUMNS sums at a time. A thread has 4 × 4 of them in each of
// the tile's bands of rows. Two bands need fewer loads, but would spill registers on a V100. So
// only the larger cards since the A100, which are known by their shared memory, have two.
constexpr int BANDS = SHARED_BYTES > 64 * 1024 ? 2 : 1;
constexpr int BAND = 32, TILE_ROWS = BANDS * BAND, TILE_COLUMNS = 128, TILE_DEPTH = 32;
static_assert(BAND * TILE_COLUMNS == 16 * THREADS && BAND == TILE_DEPTH);

// One operand of a matrix product, in global memory. Its "depth" is the axis that the product sums
// over, and its "side" is the other axis. It is stored in contiguous lines of `line` numbers, and
// Along says which of the two axes those lines run along.
enum class Along { SIDE, DEPTH };
template <Along>
struct Operand {
    const float* numbers;
    int line;
};
using BySide = Operand<Along::SIDE>;
using ByDepth = Operand<Along::DEPTH>;

// SIDE × TILE_DEPTH numbers of one operand, held in registers on their way to shared memory.
template <int SIDE, Along ALONG>
struct Slab {
    using Tile = float[TILE_DEPTH][SIDE + 4];
    static constexpr int EACH = SIDE * TILE_DEPTH / THREADS;
    static constexpr bool DEEP = ALONG == Along::DEPTH;
    // A thread's numbers start at (side, depth), and each is one step on from the last.
    static constexpr int SIDE_STEP = DEEP ? THREADS / TILE_DEPTH : 0;
    static constexpr int DEPTH_STEP = DEEP ? 0 : THREADS / SIDE;
    const int side = DEEP ? thread() / TILE_DEPTH : thread() % SIDE;
    const int depth = DEEP ? thread() % TILE_DEPTH : thread() / SIDE;
    float held[EACH] = {};

    // Reads this thread's numbers from the operand, with zeros for those beyond its edges.
    void load(Operand<ALONG> operand, int first_side, int sides, int first_depth, int depths) {
        const int s = first_side + side, k = first_depth + depth;
        const float* from = operand.numbers + (DEEP ? s * operand.line + k : k * operand.line + s);
#pragma unroll
        for (int j = 0; j < EACH; j++) {
            const bool inside = j * SIDE_STEP < sides - s && j * DEPTH_STEP < depths - k;
            held[j] = inside ? from[j * (SIDE_STEP + DEPTH_STEP) * operand.line] : 0;
        }
    }

    void store(Tile& tile) const {
#pragma unroll
        for (int j = 0; j < EACH; j++) tile[depth + j * DEPTH_STEP][side + j * SIDE_STEP] = held[j];
    }
};

using Sums = Floats<4>[BANDS][4];

// Adds the products over the first `depth` lines of two tiles to a thread's sums in USED bands.
// `left` and `right` point to the thread's first row and column in the tiles.
template <int USED>
void add_products(Sums& sums, const float* left, const float* right, int depth) {
#pragma unroll 1
    for (int eight = 0; eight < depth; eight += 8)
#pragma unroll
        for (int k = 0; k < 8; k++) {
            float a[4], b[4];
            read_vectors<4>(b, right + (eight + k) * (TILE_COLUMNS + 4));
#pragma unroll
            for (int band = 0; band < USED; band++) {
                read_vectors<4>(a, left + (eight + k) * (TILE_ROWS + 4) + band * BAND);
#pragma unroll
                for (int i = 0; i < 16; i++) sums[band][i / 4].at[i % 4] += a[i / 4] * b[i % 4];
            }
        }
}

// The matrix product. For each row and column it sums left(row, k) × right(column, k) in the order
// of k, and then calls finish(row, column, sum, load(row, column)), with several loads in flight.
template <Along LEFT, Along RIGHT, class Load, class Finish>
void multiply(
    int rows, int columns, int depth, Operand<LEFT> left, Operand<RIGHT> right, Load load,
    Finish finish) {
    struct Layout {
        typename Slab<TILE_ROWS, LEFT>::Tile left;
        typename Slab<TILE_COLUMNS, RIGHT>::Tile right;
    };
    Layout& tiles = shared<Layout>();
    // A warp has 16 columns. Lanes 1 apart share their columns and lanes 2 apart their rows, which
    // lets shared memory serve either vector in two cycles instead of four.
    const int lane = thread() % 32, warp_column = thread() / 32 * 16;
    const int own_row = 4 * (lane % 2 + lane / 8 * 2);
    const int own_column = warp_column + 4 * (lane / 2 % 4);
    Slab<TILE_ROWS, LEFT> next_left;
    Slab<TILE_COLUMNS, RIGHT> next_right;
    const int tiles_down = ceil_div(rows, TILE_ROWS);
#pragma unroll 1
    for (int tile = 0; tile < tiles_down * ceil_div(columns, TILE_COLUMNS); tile++) {
        const int top = tile % tiles_down * TILE_ROWS, start = tile / tiles_down * TILE_COLUMNS;
        next_left.load(left, top, rows, 0, depth);
        // If the whole depth fits in one slab, the right slab of the tile above can be used again.
        if (top == 0 || depth > TILE_DEPTH) next_right.load(right, start, columns, 0, depth);
        Sums sums = {};
#pragma unroll 1
        for (int first = 0; first < depth; first += TILE_DEPTH) {
            next_left.store(tiles.left);
            next_right.store(tiles.right);
            __syncthreads();
            if (first + TILE_DEPTH < depth) {
                next_left.load(left, top, rows, first + TILE_DEPTH, depth);
                next_right.load(right, start, columns, first + TILE_DEPTH, depth);
            }
            const int needed =
                start + warp_column < columns ? smaller(TILE_DEPTH, depth - first) : 0;
            const float* own_left = &tiles.left[0][own_row];
            const float* own_right = &tiles.right[0][own_column];
            if (BANDS > 1 && top + BAND < rows) {
                add_products<BANDS>(sums, own_left, own_right, needed);
            } else {
                add_products<1>(sums, own_left, own_right, needed);
            }
            __syncthreads();
        }

        // The sums pass through shared memory, so that a warp finishes adjacent columns.
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            const int band_top = top + band * BAND;
            if (band_top >= rows) break;
#pragma unroll
            for (int i = 0; i < 4; i++)
                reinterpret_cast<Floats<4>&>(tiles.right[own_row + i][own_column]) = sums[band][i];
            __syncthreads();
            constexpr int APART = THREADS / TILE_COLUMNS;
            const int row = thread() / TILE_COLUMNS, column = start + thread() % TILE_COLUMNS;
            pipeline<8>(
                column < columns ? ceil_div(smaller(BAND, rows - band_top) - row, APART) : 0,
                [&](int j) { return load(band_top + row + j * APART, column); },
                [&](int j, auto loaded) {
                    const float sum = tiles.right[row + j * APART][column - start];
                    finish(band_top + row + j * APART, column, sum, loaded);
                });
            __syncthreads();
        }
    }
}

template <class L>
void dense_forward(int count, const float* model, const float* x, float* y) {
    multiply(
        count, L::OUTPUTS, L::INPUT_SIZE, ByDepth{x, L::INPUT_SIZE},
        ByDepth{model + L::WEIGHTS_AT, L::INPUT_SIZE},
        [=](int, int o) { return L::BIAS ? model[L::BIASES_AT + o] : 0; },
        [=](int n, int o, float sum, float bias) {
            y[n * L::OUTPUTS + o] = L::RELU ? relu(sum + bias) : sum + bias;
        });
}

// Computes dx, the gradient of the layer's input x. With THROUGH_RELU, x is the output of a ReLU,
// and dx is taken back through that ReLU too.
template <class L, bool THROUGH_RELU>
void dense_input_gradient(
    int count, const float* model, const float* x, const float* dy, float* dx) {
    multiply(
        count, L::INPUT_SIZE, L::OUTPUTS, ByDepth{dy, L::OUTPUTS},
        BySide{model + L::WEIGHTS_AT, L::INPUT_SIZE},
        [=](int n, int i) { return THROUGH_RELU ? x[n * L::INPUT_SIZE + i] : 1; },
        [=](int n, int i, float sum, float input) {
            dx[n * L::INPUT_SIZE + i] = input > 0 ? sum : 0;
        });
}

template <class L>
void dense_update(int count, const Optimiser& optimiser, const float* x, const float* dy) {
    for (int o = thread(); L::BIAS && o < L::OUTPUTS; o += THREADS) {
        const Optimiser::State state = optimiser.load(L::BIASES_AT + o);
        float sum = 0;
        pipeline<16>(
            count, [&](int n) { return dy[n * L::OUTPUTS + o]; },
            [&](int, float each) { sum += each; });
        optimiser.step(L::BIASES_AT + o, state, sum);
    }
    const auto place = [](int o, int i) { return L::WEIGHTS_AT + i + o * L::INPUT_SIZE; };
    multiply(
        L::OUTPUTS, L::INPUT_SIZE, count, BySide{dy, L::OUTPUTS}, BySide{x, L::INPUT_SIZE},
        [&](int o, int i) { return optimiser.load(place(o, i)); },
        [&](int o, int i, float sum, Optimiser::State state) {
            optimiser.step(place(o, i), state, sum);
        });
}
