// The optimiser's step on one weight, computed as torch.optim does.
//
// A backward pass finishes a weight's gradient for the whole batch in one place and takes the step
// there, so the weights' gradients are never stored.
#pragma once

// The settings of Algorithm in training/algorithm.py. backend.py declares the same fields in the
// same order.
struct Algorithm {
    int batch_size, adam;
    float lr, momentum, proximal_mu, penalty, shrinkage;
};

struct Optimiser {
    const Algorithm algorithm;
    float* weights;
    float* moments;                    // WEIGHTS first moments, and then as many second ones.
    const float *anchor, *correction;  // Null where there is none.
    int step_number;                   // From 1.

    // Adam's bias corrections, folded into the step size and epsilon.
    const float root = sqrtf(-expm1f(step_number * LOG_BETA_2));
    const float step_size = algorithm.lr * root / -expm1f(step_number * LOG_BETA_1);

    struct State {
        float weight, first, second, anchor, correction;
    };

    State load(int i) const {
        return {
            weights[i],
            moments[i],
            algorithm.adam ? moments[WEIGHTS + i] : 0,
            anchor ? anchor[i] : 0,
            correction ? correction[i] : 0,
        };
    }

    void step(int i, State state, float gradient) const {
        gradient += state.correction + algorithm.proximal_mu * (state.weight - state.anchor);
        gradient += algorithm.penalty * state.weight;
        const float kept = state.weight * (1 - algorithm.shrinkage);
        if (algorithm.adam) {
            const float first = state.first + ONE_LESS_BETA_1 * (gradient - state.first);
            const float second =
                state.second + ONE_LESS_BETA_2 * (gradient * gradient - state.second);
            moments[i] = first, moments[WEIGHTS + i] = second;
            weights[i] = kept - step_size * first / (sqrtf(second) + ADAM_EPSILON * root);
        } else {
            const float velocity = algorithm.momentum * state.first + gradient;
            moments[i] = velocity;
            weights[i] = kept - algorithm.lr * velocity;
        }
    }
};
