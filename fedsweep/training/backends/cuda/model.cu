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

// A block's own global memory for what passes between layers. Each array has `capacity` examples.
struct Workspace {
    float* numbers;
    int capacity;

    float* at(int place) const { return numbers + place * afresh(capacity); }
    Winner* winners_at(int place) const { return reinterpret_cast<Winner*>(at(place)); }
};

// Runs layer N on `source` and the later layers after it. The last one writes to `outputs`.
template <bool TRAINING, int N = 0, class Source>
void forward(
    int count, const float* model, const Source& source, const Workspace& work, float* outputs) {
    using L = Layer<N>;
    float* y = N + 1 == LAYERS ? outputs : work.at(L::OUTPUTS_AT);
    if constexpr (L::CONVOLUTION) {
        convolution_forward<L, TRAINING>(count, model, source, y, work.winners_at(L::WINNERS_AT));
    } else {
        dense_forward<L>(count, model, source.numbers, y);
    }
    if constexpr (N + 1 < LAYERS) forward<TRAINING, N + 1>(count, model, Stored{y}, work, outputs);
}

template <class L, class Source>
void update(int count, const Optimiser& optimiser, const Source& source, const Workspace& work) {
    const float* dy = work.at(L::GRADIENTS_AT);
    if constexpr (L::CONVOLUTION) {
        convolution_update<L>(count, optimiser, source, dy, work.winners_at(L::WINNERS_AT));
    } else {
        dense_update<L>(count, optimiser, source.numbers, dy);
    }
}

// Backpropagates from layer N to the first layer, and updates their weights. Each layer passes its
// gradient on before its own weights change.
template <int N = LAYERS - 1, class Source>
void backward(int count, const Optimiser& optimiser, const Source& source, const Workspace& work) {
    using L = Layer<N>;
    if constexpr (N == 0) {
        update<L>(count, optimiser, source, work);
    } else {
        using Before = Layer<N - 1>;
        const float* model = optimiser.weights;
        const float* x = work.at(Before::OUTPUTS_AT);
        const float* dy = work.at(L::GRADIENTS_AT);
        float* dx = work.at(Before::GRADIENTS_AT);
        if constexpr (L::CONVOLUTION) {
            convolution_input_gradient<L>(count, model, dy, work.winners_at(L::WINNERS_AT), dx);
        } else {
            // A convolution's winners already say where its ReLU shut an output off.
            dense_input_gradient<L, Before::RELU && !Before::CONVOLUTION>(count, model, x, dy, dx);
        }
        update<L>(count, optimiser, Stored{x}, work);
        backward<N - 1>(count, optimiser, source, work);
    }
}

// Returns the source of the first layer's input. A convolution fetches the batch into shared memory
// itself, and does so again in the backward pass, which moves far fewer bytes than storing the
// batch as floats. A dense layer needs the batch stored in the workspace.
template <class L>
auto first_input(int count, const Batch& batch, const Workspace& work) {
    if constexpr (L::CONVOLUTION) {
        return batch;
    } else {
        float* x = work.at(INPUTS_AT);
        batch.fetch<L>(0, count, [=](int n, int c, int row, int column) -> float& {
            return x[((n * L::INPUTS + c) * L::HEIGHT + row) * L::WIDTH + column];
        });
        __syncthreads();
        return Stored{x};
    }
}

// A row of the table of jobs that backend.py builds. The last two fields are offsets into `draws`.
struct Job {
    int model, examples, epochs, steps_each_epoch, steps;
    int client;  // The client's rows, and then their labels.
    int orders;  // Each epoch's order of those, and then each step's key.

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
    float* own = workspaces + blockIdx.x * (2 * WEIGHTS + (long long)WORKSPACE * capacity);
    const Workspace work{own + 2 * WEIGHTS, capacity};
    for (int number = blockIdx.x; number < job_count;) {
        const Job& job = jobs[number];  // Reading it again each step leaves more registers free.
        clear(own, 2 * WEIGHTS);
        __syncthreads();

        for (int step = 0; step < job.steps; step++) {
            const int first = step % job.steps_each_epoch * algorithm.batch_size;
            const int count = smaller(algorithm.batch_size, job.examples - first);
            const int order = job.orders + step / job.steps_each_epoch * job.examples + first;
            const unsigned key = draws[job.orders + job.epochs * job.examples + step];
            const int* rows = draws + job.client;
            const Batch batch{
                dataset, moments, rows, rows + job.examples, draws + afresh(order), key,
                work.at(COLUMN_SUMS_AT)};
            const auto source = first_input<First>(count, batch, work);
            float* outputs = work.at(Last::OUTPUTS_AT);
            forward<true>(count, job.row_of(models), source, work, outputs);
            loss_gradient<Last>(count, batch, loss_table, outputs, work.at(Last::GRADIENTS_AT));
            const Optimiser optimiser{
                algorithm, job.row_of(models), own, job.row_of(anchors), job.row_of(corrections),
                step + 1};
            backward(count, optimiser, source, work);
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
    const Workspace work{workspaces + blockIdx.x * (long long)WORKSPACE * capacity, capacity};
    // Adjacent blocks have the same examples, so those come from the cache for all models but one.
    const int tasks = model_count * ceil_div(example_count, capacity);
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
        const long long model = task % model_count, first = task / model_count * capacity;
        forward<false>(
            smaller(capacity, example_count - first), models + model * WEIGHTS,
            Stored{examples + first * First::INPUT_SIZE}, work,
            outputs + (model * example_count + first) * Last::OUTPUTS);
    }
}
