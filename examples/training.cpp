// A training loop: a perceptron learns a sine wave, by gradient descent with momentum.
#include <ferrule/ferrule.h>

#include <cstdlib>
#include <exception>
#include <iostream>

namespace fr = ferrule;

namespace {

constexpr int hidden = 32;
constexpr int parameter_count = 3;

bool run() {
  fr::random::seed(0);
  const fr::Array x = fr::random::normal({256, 1});
  const fr::Array y = fr::sin(2 * x);
  const auto loss_and_gradients = fr::value_and_grad([&](const fr::Arrays& p) {
    const fr::Array guesses = fr::matmul(fr::tanh(fr::matmul(x, p[0]) + p[1]), p[2]);
    return fr::Arrays{fr::mean(fr::square(guesses - y))};
  });

  // From the parameters and their velocities to the next of each, and then the loss.
  const fr::Function step = fr::compile([&](fr::Arrays state) {
    const auto [loss, gradients] =
        loss_and_gradients({state.begin(), state.begin() + parameter_count});
    for (int i = 0; i < parameter_count; ++i) {
      fr::Array& velocity = state[parameter_count + i];
      velocity = 0.9 * velocity + gradients[i];
      state[i] -= 0.02 * velocity;
    }
    state.push_back(loss[0]);
    return state;
  });

  fr::Arrays state{fr::random::normal({1, hidden}), fr::random::normal({hidden}),
                   fr::zeros({hidden, 1})};
  for (int i = 0; i < parameter_count; ++i) state.push_back(fr::zeros_like(state[i]));
  float loss = 0;
  for (int count = 1; count <= 1000; ++count) {
    state = step(state);
    fr::eval(state);
    loss = state.back().item<float>();
    state.pop_back();
    if (count % 200 == 0) std::cout << "step " << count << ": loss " << loss << '\n';
  }
  return loss < 0.02F;
}

}  // namespace

int main() {
  try {
    return run() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
