// The two kernels. `train` runs whole jobs, and `infer` gives models' outputs on the test set.
//
// source.py defines the constants in capitals, and a Layer<N> for each layer, before this file.
// One block of threads has one model at a time and takes a batch through it layer by layer. Blocks
// share nothing and sum in a fixed order, so no result depends on what else is computed.
#include "convolution.cu"
#include "convolution_backward.cu"
#include "dense.cu"
#include "examples.cu"
#include "loss.cu"
#include "optimiser.cu"

using First = Layer<0>;
using Last = Layer<LAYERS - 1>;

// A block's own global memory for what passes between layers. It starts with `reserved` numbers,
// and each array after them has `capacity` examples.
struct Workspace {
    float* of_all_blocks;
    int reserved, capacity;

    float* start() const {
        return of_all_blocks + afresh(blockIdx.x) * (reserved + (long long)WORKSPACE * capacity);
    }
    float* at(int place) const { return start() + reserved + place * afresh(capacity); }
    Winner* winners_at(int place) const { return reinterpret_cast<Winner*>(at(place)); }
};

// Runs layer N on `source` and the later layers after it. The last one writes to outputs().
template <bool TRAINING, int N = 0, class Source, class Outputs>
void forward(
    int count, const float* model, const Source& source, const Workspace& work, Outputs outputs) {
    using L = Layer<N>;
    float* y = N + 1 == LAYERS ? outputs() : work.at(L::OUTPUTS_AT);
    if constexpr (L::CONVOLUTION) {
        convolution_forward<L, TRAINING>(count, model, source, y, work.winners_at(L::WINNERS_AT));
    } else {
        dense_forward<L>(count, model, source.numbers, y);
    }
    if constexpr (N + 1 < LAYERS) forward<TRAINING, N + 1>(count, model, Stored{y}, work, outputs);
}

template <class L, class MakeOptimiser>
void update(int count, MakeOptimiser optimiser, const float* x, const Workspace& work) {
    const float* dy = work.at(L::GRADIENTS_AT);
    if constexpr (L::CONVOLUTION) {
        convolution_update<L>(count, optimiser, x, dy, work.winners_at(L::WINNERS_AT));
    } else {
        dense_update<L>(count, optimiser(), x, dy);
    }
}

// Backpropagates from layer N to the first layer, and updates their weights. Each layer passes its
// gradient on before its own weights change. optimiser() makes the Optimiser where it is needed,
// which leaves its registers free until then.
template <int N = LAYERS - 1, class MakeOptimiser>
void backward(int count, MakeOptimiser optimiser, const Workspace& work) {
    using L = Layer<N>;
    if constexpr (N == 0) {
        update<L>(count, optimiser, work.at(INPUTS_AT), work);
    } else {
        using Before = Layer<N - 1>;
        const float* model = optimiser().weights;
        const float* x = work.at(Before::OUTPUTS_AT);
        const float* dy = work.at(L::GRADIENTS_AT);
        float* dx = work.at(Before::GRADIENTS_AT);
        if constexpr (L::CONVOLUTION) {
            convolution_input_gradient<L>(count, model, dy, work.winners_at(L::WINNERS_AT), dx);
        } else {
            // A convolution's winners already say where its ReLU shut an output off.
            dense_input_gradient<L, Before::RELU && !Before::CONVOLUTION>(count, model, x, dy, dx);
        }
        update<L>(count, optimiser, x, work);
        backward<N - 1>(count, optimiser, work);
    }
}

// Returns the source of the first layer's input. A convolution fetches the batch straight into
// shared memory. A dense layer needs it stored in the workspace first.
template <class L>
auto first_input(int count, const Batch& batch) {
    if constexpr (L::CONVOLUTION) {
        return batch;
    } else {
        batch.fetch<L, 1>(0, count, [&](int n, int c, int row, int column) -> float& {
            return batch.kept[((n * L::INPUTS + c) * L::HEIGHT + row) * L::WIDTH + column];
        });
        __syncthreads();
        return Stored{batch.kept};
    }
}

// A row of the table of jobs that backend.py builds. The last two fields are offsets into `draws`.
struct Job {
    int model, examples, epochs, steps_each_epoch, steps;
    int client;  // The client's rows, and then their labels.
    int orders;  // Each epoch's order of those, and then each step's key.

    // Where the order of a step's examples starts in `draws`, and how many examples it has.
    int order_of(int step, int batch_size) const {
        return orders + step / steps_each_epoch * examples + step % steps_each_epoch * batch_size;
    }
    int examples_in(int step, int batch_size) const {
        return smaller(batch_size, examples - step % steps_each_epoch * batch_size);
    }

    template <class Weight>
    Weight* row_of(Weight* models) const {
        return models ? models + model * (long long)WEIGHTS : nullptr;
    }
};

// Trains each job's model in place. Block b starts with job b, and then takes the next one that is
// left; `taken` starts at zero. `anchors` and `corrections` have a row for each model, or are null.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) train(
    Algorithm algorithm, int job_count, const Job* jobs, int* taken, const int* draws,
    const Number* dataset, const Moments* moments, const float* loss_table, float* models,
    const float* anchors, const float* corrections, float* workspaces, int capacity) {
    const Workspace work{workspaces, 2 * WEIGHTS, capacity};  // It starts with the moments.
    for (int number = blockIdx.x; number < job_count;) {
        // Whatever can be worked out again from the job is, which keeps registers free.
        const auto job = [&]() -> const Job& { return jobs[afresh(number)]; };
        clear(work.start(), 2 * WEIGHTS);
        __syncthreads();

        for (int step = 0; step < job().steps; step++) {
            const auto batch = [&] {
                const Job& own = job();
                const int* rows = draws + own.client;
                const int* order = draws + own.order_of(afresh(step), algorithm.batch_size);
                const unsigned key = draws[own.orders + own.epochs * own.examples + step];
                return Batch{
                    dataset, moments, rows, rows + own.examples, order, key,
                    work.at(COLUMN_SUMS_AT), work.at(INPUTS_AT)};
            };
            const auto optimiser = [&] {
                const Job& own = job();
                return Optimiser{
                    algorithm, own.row_of(models), work.start(), own.row_of(anchors),
                    own.row_of(corrections), int(afresh(step + 1))};
            };
            const int count = job().examples_in(step, algorithm.batch_size);
            const auto outputs = [&] { return work.at(Last::OUTPUTS_AT); };
            const auto source = first_input<First>(count, batch());
            forward<true>(count, job().row_of(models), source, work, outputs);
            loss_gradient<Last>(count, batch(), loss_table, outputs(), work.at(Last::GRADIENTS_AT));
            backward(count, optimiser, work);
        }

        if (thread() == 0) shared<int>() = gridDim.x + atomicAdd(taken, 1);
        __syncthreads();
        number = shared<int>();
    }
}

// Fills `outputs`, (models, examples, classes). A block takes one model and `capacity` examples at
// a time.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) infer(
    int model_count, const float* models, int example_count, const float* examples, float* outputs,
    float* workspaces, int capacity) {
    const Workspace work{workspaces, 0, capacity};
    // Adjacent blocks have the same examples, so those come from the cache for all models but one.
    const int tasks = model_count * ceil_div(example_count, capacity);
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
        const long long model = task % model_count, first = task / model_count * capacity;
        forward<false>(
            smaller(capacity, example_count - first), models + model * WEIGHTS,
            Stored{examples + first * First::INPUT_SIZE}, work,
            [&] { return outputs + (model * example_count + first) * Last::OUTPUTS; });
    }
}
