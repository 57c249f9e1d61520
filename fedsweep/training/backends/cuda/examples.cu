// Where a layer's input comes from: a batch of the training set, or numbers that are stored.
//
// Both sources have fetch<L, VECTOR>(first, count, place), which writes the numbers of `count`
// examples to place(example - first, channel, y, x). A row's places must be adjacent, and aligned
// for vectors of VECTOR numbers. The caller must follow it with a barrier.
#pragma once
#include "block.cu"

// Where the i-th of an example's numbers lies in the input of the layer L.
template <class L>
struct Position {
    int channel, y, x;

    Position(unsigned i)
        : channel(i / (L::HEIGHT * L::WIDTH)), y(i / L::WIDTH % L::HEIGHT), x(i % L::WIDTH) {}
};

// Test examples, or an earlier layer's outputs: (examples, channels, height, width).
struct Stored {
    const float* numbers;

    template <class L, int VECTOR, class Place>
    void fetch(int first, int count, Place place) const {
        using Vector = Floats<VECTOR>;
#pragma unroll 1
        for (int i = thread() * VECTOR; i < L::INPUT_SIZE; i += THREADS * VECTOR) {
            const Position<L> at(i);
            const float* from = numbers + first * L::INPUT_SIZE + i;
            pipeline<VECTOR == 4 ? 7 : 12>(
                count,
                [&](int n) { return *reinterpret_cast<const Vector*>(from + n * L::INPUT_SIZE); },
                [&](int n, Vector vector) {
                    reinterpret_cast<Vector&>(place(n, at.channel, at.y, at.x)) = vector;
                });
        }
    }
};

// The colour changes of data/augment.py, for one pixel.
template <int CHANNELS>
struct Colour {
    float at[CHANNELS];

    float grey() const {
        if constexpr (CHANNELS == 3)
            return GREY_RED * at[0] + GREY_GREEN * at[1] + GREY_BLUE * at[2];
        float sum = 0;
        for (float channel : at) sum += channel;
        return sum / CHANNELS;
    }

    void move_away_from(float centre, float amount) {
        for (float& channel : at) channel = __saturatef(channel + amount * (channel - centre));
    }

    void turn_hue(float turn) {
        const float red = at[0], green = at[1], blue = at[2];
        const float value = fmaxf(red, fmaxf(green, blue));
        const float chroma = value - fminf(red, fminf(green, blue));
        float hue = red - green + 4 * chroma;
        if (value == green) hue = blue - red + 2 * chroma;
        if (value == red) hue = green - blue;
        const float sixths = hue / fmaxf(chroma, 1e-12f) + 6 * turn;
        // A channel fades from one to two sixths of the hue circle away from its own colour.
#pragma unroll
        for (int c = 0; c < 3; c++) {
            const float apart = fabsf(sixths - 2 * c);
            at[c] = value - chroma * __saturatef(fminf(apart, fabsf(6 - apart)) - 1);
        }
    }
};

// One channel's mean, and one over its deviation.
struct Moments {
    float mean, precision;

    float standardise(float number) const { return (number - mean) * precision; }
};

// The examples of one training step. The batch's example n is the client's example order[n].
struct Batch {
    const Number* dataset;
    const Moments* moments;
    const int *rows, *labels, *order;
    unsigned key;
    float* column_sums;  // Room for a number for each column of each image.
    float* kept;         // Fetching also stores the examples here, for the backward pass.

    int label(int n) const { return labels[order[n]]; }

    template <class L, int VECTOR, class Place>
    void fetch(int first, int count, Place place) const {
        if constexpr (AUGMENT) {
            crop_and_brighten<L>(first, count, place);
            __syncthreads();
            recolour<L>(first, count, place);
        } else {
#pragma unroll 1
            for (int i = thread(); i < L::INPUT_SIZE; i += THREADS) {
                const Position<L> at(i);
                const Moments own = moments[at.channel];
                pipeline<8>(
                    count, [&](int n) { return example<L>(first + n)[i]; },
                    [&](int n, Number number) {
                        place(n, at.channel, at.y, at.x) = kept[(first + n) * L::INPUT_SIZE + i] =
                            own.standardise(number * SCALE);
                    });
            }
        }
    }

  private:
    enum Draw { TOP, LEFT, FLIP, BRIGHTNESS, CONTRAST, SATURATION, TURN };

    template <class L>
    const Number* example(int n) const {
        return dataset + rows[order[n]] * (long long)L::INPUT_SIZE;
    }

    // The uniform number from 0 to 1 that data/augment.py draws for this image and purpose.
    float draw(int n, Draw purpose) const {
        unsigned x = key + unsigned(n * DRAWS + purpose) * 0x9E3779B1u;
        for (int round = 0; round < 2; round++) x = (x ^ (x >> 16)) * 0x45D9F3Bu;
        return ((x ^ (x >> 16)) >> 8) * 0x1p-24f;
    }

    int shift(int n, Draw axis) const {
        return int(draw(n, axis) * (2 * CROP_PADDING + 1)) - CROP_PADDING;
    }

    float signed_draw(int n, Draw purpose) const { return 2 * draw(n, purpose) - 1; }

    // A thread takes one column of one image, here and in recolour.
    template <class L, class Place>
    void crop_and_brighten(int first, int count, Place place) const {
        constexpr int ROWS_IN_FLIGHT = larger(1, 24 / L::INPUTS);
        for (unsigned column = thread(); column < count * L::WIDTH; column += THREADS) {
            const int own = column / L::WIDTH, n = first + own, x = column % L::WIDTH;
            const int from_x = (draw(n, FLIP) < 0.5f ? L::WIDTH - 1 - x : x) + shift(n, LEFT);
            const int down = shift(n, TOP);
            const float brightness = SCALE * (1 + JITTER * signed_draw(n, BRIGHTNESS));
            const Number* image = example<L>(n);
            float sum = 0;
#pragma unroll ROWS_IN_FLIGHT
            for (int y = 0; y < L::HEIGHT; y++) {
                const int from_y = y + down;
                const bool inside = unsigned(from_y) < L::HEIGHT && unsigned(from_x) < L::WIDTH;
                Colour<L::INPUTS> colour;
#pragma unroll
                for (int c = 0; c < L::INPUTS; c++) {
                    const Number raw =
                        inside ? image[(c * L::HEIGHT + from_y) * L::WIDTH + from_x] : 0;
                    place(own, c, y, x) = colour.at[c] = __saturatef(raw * brightness);
                }
                sum += colour.grey();
            }
            column_sums[column] = sum;
        }
    }

    template <class L, class Place>
    void recolour(int first, int count, Place place) const {
        Moments own_moments[L::INPUTS];
#pragma unroll
        for (int c = 0; c < L::INPUTS; c++) own_moments[c] = moments[c];
        for (unsigned column = thread(); column < count * L::WIDTH; column += THREADS) {
            const int own = column / L::WIDTH, n = first + own, x = column % L::WIDTH;
            const float contrast = JITTER * signed_draw(n, CONTRAST);
            const float saturation = JITTER * signed_draw(n, SATURATION);
            const float turn = HUE * signed_draw(n, TURN);
            float* kept_column = kept + n * L::INPUT_SIZE + x;
            float sum = 0;
            for (int other = 0; other < L::WIDTH; other++)
                sum += column_sums[own * L::WIDTH + other];
#pragma unroll 4
            for (int y = 0; y < L::HEIGHT; y++) {
                Colour<L::INPUTS> colour;
#pragma unroll
                for (int c = 0; c < L::INPUTS; c++) colour.at[c] = place(own, c, y, x);
                colour.move_away_from(sum / (L::HEIGHT * L::WIDTH), contrast);
                if constexpr (L::INPUTS == 3) {
                    colour.move_away_from(colour.grey(), saturation);
                    colour.turn_hue(turn);
                }
#pragma unroll
                for (int c = 0; c < L::INPUTS; c++)
                    place(own, c, y, x) = kept_column[(c * L::HEIGHT + y) * L::WIDTH] =
                        own_moments[c].standardise(colour.at[c]);
            }
        }
    }
};
