// Declares the types that a plan may wrap around an operand; adapters.cuh defines them. A SIZE is
// not a size itself, but the index of one that is passed at launch (`Layout::adapter_size`).
template <class Row>
struct Doubled;
template <class Row, int AXIS, int BUFFER, int VIEW, int SIZE>
struct Either;
template <int WIDTH_IN_BYTES, bool SIGNED>
struct Integer;
template <class Row, int SIZE>
struct Position;
template <class Row, bool HALVED, i64 STEP>
struct Table;
template <class Row, class Positions, int SIZE>
struct Gathered;
