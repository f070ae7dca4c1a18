// Strings, containers, tensors and errors.
#include <numeric>

#include "check.hpp"

using namespace packcall;

TEST(strings_of_every_small_size_keep_their_nuls) {
    for (size_t size = 0; size < 20; size++) {
        std::string text(size, 'x');
        if (size) text[size / 2] = '\0';
        Value value(text), bytes(Bytes{text});
        CHECK(value.as<std::string>() == text && bytes.as<Bytes>().data == text);
        CHECK(pc_value_span(&value.raw()).data[size] == '\0');
        CHECK_FAILS(bytes.as<std::string>(), "TypeError: expected str, got bytes");
    }
}

TEST(a_kept_view_outlives_the_memory_that_it_showed) {
    Value text, tensor;
    {
        std::string characters(40, 'y');
        PCValue view{PC_C_STR, 0, {0}};
        view.as_pointer = characters.data();
        text = Convert<Value>::from(view);

        std::vector<float> numbers{1, 2, 3};
        int64_t shape = 3;
        PCDLTensor dl{numbers.data(), cpu(), 1, dtype_of<float>(), &shape, nullptr, 0};
        Function("keep", [&](Tensor kept) { tensor = kept; })(TensorView(dl));
    }
    CHECK(text.as<std::string>() == std::string(40, 'y'));
    CHECK(tensor.as<Tensor>().data<const float>()[2] == 3);
    CHECK_FAILS(tensor.as<Tensor>().data<float>(), "read-only");
}

TEST(integers_are_never_narrowed_silently) {
    CHECK(Value(INT64_MIN).as<int64_t>() == INT64_MIN);
    CHECK_FAILS(Value(256).as<uint8_t>(), "OverflowError: expected an int from 0 to 255, got 256");
    CHECK_FAILS(Value(-1).as<uint64_t>(), "OverflowError");
    CHECK_FAILS(Value{UINT64_MAX}, "OverflowError");
}

TEST(containers_round_trip) {
    using Table = std::map<std::string, std::tuple<int, std::vector<std::optional<double>>>>;
    Table table{{"a key that is not small", {1, {2.5, std::nullopt}}}, {"", {0, {}}}};
    CHECK(Value(table).as<Table>() == table);
}

TEST(nesting_stops_at_the_limit) {
    Value nested("a string that would leak");
    for (int depth = 0; depth < PC_MAX_DEPTH; depth++) nested = std::vector<Value>{nested};
    CHECK_FAILS(Value(std::vector<Value>{"another such string", nested}), "ValueError");
}

TEST(tensors_are_aligned_and_impossible_shapes_are_refused) {
    Tensor tensor = Tensor::empty<uint8_t>({3, 5});
    CHECK(reinterpret_cast<uintptr_t>(tensor.data<uint8_t>()) % PC_TENSOR_ALIGNMENT == 0);
    CHECK(Tensor::empty<float>({}).size() == 1 && Tensor::empty<float>({4, 0}).size() == 0);
    CHECK_FAILS(Tensor::empty<float>({-1}), "ValueError");
    CHECK_FAILS(Tensor::empty<float>({INT64_MAX, INT64_MAX}), "Error: ");
    CHECK_FAILS(Tensor::empty<float>(std::vector<int64_t>(PC_MAX_DIMENSIONS + 1, 1)), "ValueError");
}

TEST(a_copy_follows_negative_and_transposed_strides) {
    std::vector<int32_t> numbers(6);
    std::iota(numbers.begin(), numbers.end(), 0);
    int64_t shape[] = {3, 2}, strides[] = {-1, 3};
    PCDLTensor from{&numbers[2], cpu(), 2, dtype_of<int32_t>(), shape, strides, 0};
    Tensor to = Tensor::empty<int32_t>({3, 2});
    check(pc_tensor_copy(&from, &to.dl()));
    CHECK(std::vector(to.data<int32_t>(), to.data<int32_t>() + 6) == std::vector{2, 5, 1, 4, 0, 3});
    Tensor other = Tensor::empty<int32_t>({2, 3});
    CHECK_FAILS(check(pc_tensor_copy(&from, &other.dl())), "ValueError");
}

TEST(a_wrapped_tensor_frees_its_context_once_even_if_it_is_refused) {
    for (int64_t length : {1, -1}) {
        int freed = 0;
        PCDLTensor dl{&freed, cpu(), 1, dtype_of<int>(), &length, nullptr, 0};
        auto count = [](void *context) { ++*static_cast<int *>(context); };
        PCTensor *tensor;
        if (pc_tensor_wrap(&dl, 0, &freed, count, &tensor)) Error::take();
        else CHECK(freed == 0), pc_release(&tensor->header);
        CHECK(freed == 1);
    }
}

TEST(errors_name_the_function_and_the_argument) {
    Function repeat("repeat", [](std::string text, int times) { return text.at(times); });
    CHECK_FAILS(repeat("a"), "TypeError: repeat takes 2 arguments, got 1");
    CHECK_FAILS(repeat("a", 1.5), "TypeError: repeat, argument 2: expected int, got float");
    CHECK_FAILS(repeat("a", 5), "IndexError");
}

TEST(a_failure_without_an_error_says_so) {
    PCObject *silent;
    auto fail = [](void *, const PCValue *, int32_t, PCValue *) { return -1; };
    check(pc_function_create(fail, nullptr, nullptr, 0, &silent));
    CHECK_FAILS(Function{silent}(), "failed without raising an error");
}
