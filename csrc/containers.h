// torch 2.11 builds extensions as C++17, which lacks these.
#pragma once

#include <algorithm>
#include <vector>

namespace gradbuf {

template <typename Item, typename Predicate>
void erase_where(std::vector<Item>& items, Predicate predicate) {
  items.erase(std::remove_if(items.begin(), items.end(), predicate), items.end());
}

template <typename Items, typename Predicate>
bool any_of(const Items& items, Predicate predicate) {
  return std::any_of(items.begin(), items.end(), predicate);
}

template <typename Item, typename Value>
bool contains(const std::vector<Item>& items, const Value& value) {
  return std::find(items.begin(), items.end(), value) != items.end();
}

} // namespace gradbuf
