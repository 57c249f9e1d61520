// The tools that every pass uses: a block's shared memory, and loops spread over its threads.
//
// A pass is a function that all THREADS threads of a block call together. It ends with a barrier,
// so the next pass may read what it wrote and reuse the shared memory.
#pragma once

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return ceil_div(count, size) * size; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a < b ? b : a; }

// Returns its argument, but hides from the compiler that the number never changes. The compiler
// would otherwise work out every pass's addresses once, ahead of all steps, and then have to spill
// them from the registers.
inline unsigned afresh(unsigned number) {
    asm volatile("" : "+r"(number));
    return number;
}

inline unsigned thread() { return afresh(threadIdx.x); }

// N floats that one instruction reads or writes.
template <int N>
struct alignas(4 * N) Floats {
    float at[N];
};

template <int N>
struct alignas(N) Bytes {
    unsigned char at[N];
};

// Returns the widest vector, of 4, 2 or 1 numbers, that divides all of these sizes.
template <class... Sizes>
constexpr int widest_vector(Sizes... sizes) {
    const int bits = (sizes | ...);
    return bits % 4 == 0 ? 4 : bits % 2 == 0 ? 2 : 1;
}

// Copies TOTAL floats into registers, N at a time. `from` must be aligned as Floats<N> is.
template <int N, int TOTAL>
void read_vectors(float (&into)[TOTAL], const float* from) {
#pragma unroll
    for (int first = 0; first < TOTAL; first += N) {
        const Floats<N> vector = *reinterpret_cast<const Floats<N>*>(from + first);
#pragma unroll
        for (int i = 0; i < N; i++)
            if (first + i < TOTAL) into[first + i] = vector.at[i];
    }
}

extern __shared__ Floats<4> shared_memory[];

// Returns the block's shared memory as the struct that the current pass lays it out in.
// card.py looks for the assertion's message in the compiler's output.
template <class Layout>
Layout& shared() {
    static_assert(sizeof(Layout) <= SHARED_BYTES, "a layer does not fit in shared memory");
    return *reinterpret_cast<Layout*>(shared_memory);
}

// Returns how many objects of type Each fit in shared memory beside `taken` bytes, and at least 1.
template <class Each>
constexpr int room_for(int taken) {
    return larger(1, (SHARED_BYTES - taken) / int(sizeof(Each)));
}

// Calls store(j, load(j)) in this thread for every j below count. It issues IN_FLIGHT loads before
// it uses the first, because it would otherwise wait for global memory once for each of them.
template <int IN_FLIGHT, class Load, class Store>
void pipeline(int count, Load load, Store store) {
#pragma unroll 1
    for (int first = 0; first < count; first += IN_FLIGHT) {
        decltype(load(0)) loaded[IN_FLIGHT] = {};
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++)
            if (j < count - first) loaded[j] = load(first + j);
#pragma unroll
        for (int j = 0; j < IN_FLIGHT; j++)
            if (j < count - first) store(first + j, loaded[j]);
    }
}

// Calls store(i, load(i)) for every i below count, with the work spread over the block's threads.
template <int IN_FLIGHT = 4, class Load, class Store>
void for_each(int count, Load load, Store store) {
    const int own = thread();
    pipeline<IN_FLIGHT>(
        ceil_div(count - own, THREADS), [&](int j) { return load(own + j * THREADS); },
        [&](int j, auto loaded) { store(own + j * THREADS, loaded); });
}

// Zeroes `count` numbers, which must be a whole number of aligned vectors of four.
inline void clear(float* numbers, int count) {
    Floats<4>* vectors = reinterpret_cast<Floats<4>*>(numbers);
    for (int i = thread(); i < count / 4; i += THREADS) vectors[i] = {};
}

// Returns how many examples to take at a time, if there is room for `most` and each makes `tasks`
// tasks. Threads take one task each in a round, and the number leaves few of them idle.
constexpr int filling_rounds(int most, int tasks) {
    const int rounds = most * tasks / THREADS;
    return rounds && tasks < THREADS / 4 ? rounds * THREADS / tasks : most;
}

// Calls body(first, size) for groups of about equal size, at most MOST, that cover count examples.
template <int MOST, class Body>
void for_groups(int count, Body body) {
    const int size = ceil_div(count, ceil_div(count, MOST));
#pragma unroll 1
    for (int first = 0; first < count; first += size) body(first, smaller(size, count - first));
}

// Unlike fmaxf, this keeps a NaN, so that a model that has diverged is seen to have.
inline float relu(float x) { return x < 0 ? 0 : x; }
