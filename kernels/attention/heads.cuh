// A view of a [tokens, heads, channels] tensor with dense channels, or of a [tokens, heads] tensor of scales. A null
// address means that the tensor is absent.
struct Heads {
    u64 address;
    i64 row_stride, head_stride;

    template <class Element> INLINE Element* at(i64 row, i64 head) const {
        return (Element*)address + row * row_stride + head * head_stride;
    }
    INLINE f32 scale(i64 row, i64 head) const { return address ? *at<f32>(row, head) : 1.0f; }
};
