// Predicts whether more gradients will reach a parameter in this backward. A wrong prediction
// costs time only: a gradient that comes after its bucket was launched takes the late path.
#pragma once

namespace gradbuf {

enum class Wait {
  kNo,
  kGuess, // history says that more will come; a later bucket that is ready may overtake this one
  kFirm,
};

// A gradient is *announced* if the graph that opened the pass lists its AccumulateGrad. It is
// *hidden* if it comes from any other graph, as under reentrant checkpointing.
class Forecast {
 public:
  // `cautious`: with no history to go by, suspect every unannounced parameter of being hidden.
  // `direct`: the layer writes before its hook, so its gradient cannot be late.
  void open(bool announced, bool cautious, bool direct) {
    announced_ = announced;
    hidden_ = 0;
    until_end_ = direct ? cautious || (!announced && usual_ == 0) : cautious && !announced;
    firm_ = firm_ || direct;
  }

  void fire(bool in_opening_graph) {
    if (announced_ && in_opening_graph) {
      announced_ = false;
    } else {
      ++hidden_;
    }
  }

  // Called before fire(). A parameter that was overtaken wrongly once is waited for from then on.
  void was_late() {
    firm_ = firm_ || hidden_ < usual_;
  }

  void close() {
    if (hidden_ >= usual_ || ++passes_below_usual_ > kMemory) {
      usual_ = hidden_;
      passes_below_usual_ = 0;
    }
  }

  bool announced() const {
    return announced_;
  }
  Wait wait() const {
    if (announced_ || until_end_) {
      return Wait::kFirm;
    }
    if (hidden_ >= usual_) {
      return Wait::kNo;
    }
    return firm_ ? Wait::kFirm : Wait::kGuess;
  }

 private:
  // For how many passes a count of hidden gradients is expected after it was last seen.
  static constexpr int kMemory = 16;

  bool announced_ = false;
  bool until_end_ = false;
  int hidden_ = 0;

  bool firm_ = false;
  int usual_ = 0;
  int passes_below_usual_ = 0;
};

} // namespace gradbuf
