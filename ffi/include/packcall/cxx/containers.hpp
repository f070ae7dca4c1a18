// The standard containers as lists, tuples, dicts and None. Each conversion copies the container.
#ifndef PACKCALL_CXX_CONTAINERS_HPP
#define PACKCALL_CXX_CONTAINERS_HPP

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "value.hpp"

namespace packcall {
namespace detail {

inline const PCContainer &container(int32_t type, const PCValue &value) {
    return *reinterpret_cast<const PCContainer *>(expect(type, value).as_object);
}

inline Value make_array(const std::vector<Value> &items, uint32_t flags) {
    PCObject *array;
    check(pc_array_create(raw(items.data()), items.size(), flags, &array));
    return Value::adopt(pc_object(array));
}

} // namespace detail

template <class T>
struct Convert<std::optional<T>> {
    static std::optional<T> from(const PCValue &value) {
        if (value.type == PC_NONE) return std::nullopt;
        return Convert<T>::from(value);
    }
    static Value to(const std::optional<T> &item) { return item ? Value(*item) : Value(); }
};

template <class T>
struct Convert<std::vector<T>> {
    static std::vector<T> from(const PCValue &value) {
        const PCContainer &array = detail::container(PC_ARRAY, value);
        std::vector<T> items;
        items.reserve(array.size);
        for (size_t i = 0; i < array.size; i++) items.push_back(Convert<T>::from(array.items[i]));
        return items;
    }
    static Value to(const std::vector<T> &items) {
        std::vector<Value> values;
        values.reserve(items.size());
        for (const T &item : items) values.emplace_back(item);
        return detail::make_array(values, 0);
    }
};

template <class... Ts>
struct Convert<std::tuple<Ts...>> {
    static std::tuple<Ts...> from(const PCValue &value) {
        const PCContainer &array = detail::container(PC_ARRAY, value);
        if (array.size != sizeof...(Ts))
            throw Error("TypeError", "expected " + std::to_string(sizeof...(Ts)) + " items, got " +
                                         std::to_string(array.size));
        return from(array, std::index_sequence_for<Ts...>());
    }
    static Value to(const std::tuple<Ts...> &items) {
        std::vector<Value> values;
        std::apply([&](const Ts &...each) { (values.emplace_back(each), ...); }, items);
        return detail::make_array(values, PC_ARRAY_TUPLE);
    }

private:
    template <size_t... index>
    static std::tuple<Ts...> from(const PCContainer &array, std::index_sequence<index...>) {
        return std::tuple<Ts...>{Convert<Ts>::from(array.items[index])...};
    }
};

template <class K, class V>
struct Convert<std::map<K, V>> {
    static std::map<K, V> from(const PCValue &value) {
        const PCContainer &pairs = detail::container(PC_MAP, value);
        std::map<K, V> items;
        for (const PCValue *pair = pairs.items; pair < pairs.items + 2 * pairs.size; pair += 2)
            items.emplace(Convert<K>::from(pair[0]), Convert<V>::from(pair[1]));
        return items;
    }
    static Value to(const std::map<K, V> &items) {
        std::vector<Value> pairs;
        for (const auto &[key, item] : items) {
            pairs.emplace_back(key);
            pairs.emplace_back(item);
        }
        PCObject *map;
        check(pc_map_create(detail::raw(pairs.data()), items.size(), &map));
        return Value::adopt(pc_object(map));
    }
};

} // namespace packcall

#endif
