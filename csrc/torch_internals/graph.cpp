#include "torch_internals/graph.h"

#include <c10/util/hash.h>

#include <cstring>

#include "containers.h"

namespace gradbuf {

bool running_graph_accumulates_all() {
  return torch::autograd::get_current_graph_task_exec_info()->empty();
}

bool running_graph_asks_for(Node* node) {
  const auto& plan = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = plan.find(node);
  return found != plan.end() && found->second.needed_;
}

bool running_graph_runs(Node* node) {
  return running_graph_nodes().count(node) > 0 &&
      (running_graph_accumulates_all() || running_graph_asks_for(node));
}

bool is_custom_function(const Node* node) {
  // Node::name() would take the GIL.
  const char* type = typeid(*node).name();
  return std::strstr(type, "PyNode") != nullptr || std::strstr(type, "CppNode") != nullptr;
}

bool running_graph_may_nest() {
  return (running_node() && is_custom_function(running_node())) ||
      any_of(running_graph_nodes(), is_custom_function);
}

uint64_t running_graph_fingerprint(const std::vector<Node*>& accumulate_grads) {
  // Autograd runs the ready node that was made last. AccumulateGrad has no edges, and runs at once.
  std::vector<Node*> nodes;
  for (Node* node : running_graph_nodes()) {
    if (node->num_outputs() > 0 && running_graph_runs(node)) {
      nodes.push_back(node);
    }
  }
  std::sort(nodes.begin(), nodes.end(), [](const Node* a, const Node* b) {
    return a->sequence_nr() < b->sequence_nr();
  });
  std::unordered_map<const Node*, uint64_t> labels(nodes.size() + accumulate_grads.size());
  uint64_t label = 0;
  for (Node* node : accumulate_grads) {
    ++label;
    if (running_graph_runs(node)) {
      labels[node] = label;
    }
  }
  for (const Node* node : nodes) {
    labels[node] = ++label;
  }
  uint64_t hash = 0;
  const auto mix = [&hash](uint64_t value) { hash = c10::twang_mix64(hash ^ value); };
  mix(labels[running_node()]);
  for (const Node* node : nodes) {
    mix(std::hash<std::string_view>()(typeid(*node).name()));
    for (const auto& edge : node->next_edges()) {
      mix(labels[edge.function.get()]);
    }
  }
  return hash;
}

bool GradProducers::all_wrote_directly(int64_t writes) {
  if (std::exchange(task_, running_task()) != running_task()) {
    by_consumer_.clear();
    for (Node* node : running_graph_nodes()) {
      for (const auto& edge : node->next_edges()) {
        if (edge.is_valid() && edge.function->num_outputs() == 0) {
          by_consumer_[edge.function.get()].push_back(node);
        }
      }
    }
  }
  const auto& nodes = by_consumer_[running_node()];
  if (nodes.size() <= 1) {
    return true;
  }
  if (writes > 0) {
    return writes >= static_cast<int64_t>(nodes.size()) &&
        std::all_of(nodes.begin(), nodes.end(), is_custom_function);
  }
  const auto like_first = [&](const Node* node) { return node->name() == nodes[0]->name(); };
  return std::all_of(nodes.begin(), nodes.end(), like_first);
}

} // namespace gradbuf
