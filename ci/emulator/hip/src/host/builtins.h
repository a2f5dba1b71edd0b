// What clang gives a gfx90a kernel, for the same source compiled as plain C++. Anything that involves
// another lane, or memory, goes to the emulator.

// The attributes `global`, `device` and `shared` are ignored. This one lets the compiler drop every kernel
// but the one that is wanted.
#define amdgpu_flat_work_group_size(least, most) internal_linkage
#define amdgpu_waves_per_eu(least)
// Each host thread runs its own workgroup, so shared memory is found through a function.
#define shared_memory (*emulator_shared_memory())

#define UNCHECKED __attribute__((noinline, no_sanitize("kernel-address")))
// The same for as long as a fiber lives.
#define CONSTANT __attribute__((const)) UNCHECKED
#define CALLER __builtin_return_address(0)

namespace emulator {

using Size = __SIZE_TYPE__;

// These mirror machine/workgroup.rs and machine/wave.rs.
enum class Access : unsigned { Read, Write, Atomic };
enum class Meeting : unsigned { Barrier, WaveBarrier, Permute, MultiplyF16, MultiplyBf16, MultiplyI8, Sleep };

struct Interface {
    unsigned thread;
    unsigned block[3];
    char (*shared)[];
    void (*access)(Interface*, Access, Size address, Size size, Size alignment, void* site);
    void (*release)(Interface*);
    void (*meet)(Interface*, Meeting, void* operands, void* site);
    void (*refuse)(Interface*, const char* what, void* site);
    void (*publish)(Interface*, unsigned* at, unsigned value, void* site);
    unsigned long (*nanoseconds)();
};

using Halves = _Float16 __attribute__((vector_size(8)));
using Shorts = short __attribute__((vector_size(8)));
using Floats = float __attribute__((vector_size(16)));
using Integers = int __attribute__((vector_size(16)));

struct Permutation {
    unsigned address, value;
};

struct Fragments {
    Shorts a, b;
    Floats sums;
};

static thread_local Interface* current;

template <class Arguments>
constexpr unsigned argument_bytes(void (*)(Arguments)) {
    return sizeof(Arguments);
}

template <class Arguments>
UNCHECKED void run(void (*kernel)(Arguments), Interface* interface, const void* bytes) {
    current = interface;
    Arguments arguments;
    __builtin_memcpy(&arguments, bytes, sizeof(Arguments));
    kernel(arguments);
}

UNCHECKED static Floats multiply(Meeting meeting, Fragments fragments, bool has_modifiers, void* site) {
    if (has_modifiers) current->refuse(current, "MFMA with cbsz, abid or blgp", site);
    current->meet(current, meeting, &fragments, site);
    return fragments.sums;
}

// The transcendental unit reads and writes subnormals as zero.
static float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

}  // namespace emulator

CONSTANT char (*emulator_shared_memory())[] { return emulator::current->shared; }
CONSTANT static unsigned __builtin_amdgcn_workitem_id_x() { return emulator::current->thread; }
CONSTANT static unsigned __builtin_amdgcn_workgroup_id_x() { return emulator::current->block[0]; }
CONSTANT static unsigned __builtin_amdgcn_workgroup_id_y() { return emulator::current->block[1]; }
CONSTANT static unsigned __builtin_amdgcn_workgroup_id_z() { return emulator::current->block[2]; }

// Divergent code uses it, where fibers cannot meet. So it serves only a value that is known to be uniform.
UNCHECKED static int __builtin_amdgcn_readfirstlane(int value) {
    using namespace emulator;
    if (value != current->thread / 64) current->refuse(current, "readfirstlane of a varying value", CALLER);
    return value;
}

UNCHECKED static void __builtin_amdgcn_fence(int order, const char* scope) {
    bool is_narrow = !__builtin_strcmp(scope, "wavefront") || !__builtin_strcmp(scope, "singlethread");
    if (order != __ATOMIC_ACQUIRE && !is_narrow) emulator::current->release(emulator::current);
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

UNCHECKED static void __builtin_amdgcn_s_barrier() {
    emulator::current->meet(emulator::current, emulator::Meeting::Barrier, nullptr, CALLER);
}

UNCHECKED static void __builtin_amdgcn_wave_barrier() {
    emulator::current->meet(emulator::current, emulator::Meeting::WaveBarrier, nullptr, CALLER);
}

UNCHECKED static int __builtin_amdgcn_ds_bpermute(int address, int value) {
    emulator::Permutation operands{unsigned(address), unsigned(value)};
    emulator::current->meet(emulator::current, emulator::Meeting::Permute, &operands, CALLER);
    return operands.value;
}

UNCHECKED static emulator::Floats __builtin_amdgcn_mfma_f32_16x16x16f16(emulator::Halves a,
                                                                        emulator::Halves b,
                                                                        emulator::Floats sums, int cbsz,
                                                                        int abid, int blgp) {
    using namespace emulator;
    return multiply(Meeting::MultiplyF16, {Shorts(a), Shorts(b), sums}, cbsz || abid || blgp, CALLER);
}

UNCHECKED static emulator::Floats __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(emulator::Shorts a,
                                                                            emulator::Shorts b,
                                                                            emulator::Floats sums, int cbsz,
                                                                            int abid, int blgp) {
    using namespace emulator;
    return multiply(Meeting::MultiplyBf16, {a, b, sums}, cbsz || abid || blgp, CALLER);
}

UNCHECKED static emulator::Integers __builtin_amdgcn_mfma_i32_16x16x16i8(int a, int b,
                                                                         emulator::Integers sums, int cbsz,
                                                                         int abid, int blgp) {
    using namespace emulator;
    auto widen = [](int word) {
        using Bytes = signed char __attribute__((vector_size(4)));
        return __builtin_convertvector(Bytes(word), Shorts);
    };
    return Integers(
        multiply(Meeting::MultiplyI8, {widen(a), widen(b), Floats(sums)}, cbsz || abid || blgp, CALLER));
}

// v_perm_b32. Selectors 0 to 7 pick a byte, 8 to 11 the sign of a half, 12 zeros and the rest ones.
static unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
    unsigned long bytes = (unsigned long)high << 32 | low;
    unsigned result = 0;
    for (int place = 0; place < 32; place += 8) {
        unsigned selector = selectors >> place & 0xff;
        unsigned byte = selector < 8    ? bytes >> 8 * selector
                        : selector < 12 ? -(bytes >> (16 * (selector - 8) + 15) & 1)
                                        : -(selector > 12);
        result |= (byte & 0xff) << place;
    }
    return result;
}

#define TRANSCENDENTAL(name, result)                \
    static float __builtin_amdgcn_##name(float x) { \
        x = emulator::flushed(x);                   \
        return emulator::flushed(result);           \
    }
TRANSCENDENTAL(exp2f, __builtin_exp2f(x))
TRANSCENDENTAL(logf, __builtin_log2f(x))
TRANSCENDENTAL(rsqf, 1 / __builtin_sqrtf(x))
TRANSCENDENTAL(rcpf, 1 / x)

#define ATOMIC(name)                                                                      \
    template <class T>                                                                    \
    UNCHECKED T emulator_atomic_##name(T* at, T value) {                                  \
        using namespace emulator;                                                         \
        current->access(current, Access::Atomic, Size(at), sizeof(T), sizeof(T), CALLER); \
        return __atomic_fetch_##name(at, value, __ATOMIC_ACQ_REL);                        \
    }
ATOMIC(add)
ATOMIC(or)
#define __scoped_atomic_fetch_add(at, value, order, scope) emulator_atomic_add(at, value)
#define __scoped_atomic_fetch_or(at, value, order, scope) emulator_atomic_or(at, value)

UNCHECKED static unsigned emulator_atomic_load(const unsigned* at) {
    using namespace emulator;
    current->access(current, Access::Read, Size(at), sizeof(*at), sizeof(*at), CALLER);
    return __atomic_load_n(at, __ATOMIC_ACQUIRE);
}

UNCHECKED static void emulator_atomic_store(unsigned* at, unsigned value) {
    emulator::current->publish(emulator::current, at, value, CALLER);
}
#define __scoped_atomic_load_n(at, order, scope) emulator_atomic_load(at)
#define __scoped_atomic_store_n(at, value, order, scope) emulator_atomic_store(at, value)

UNCHECKED static void __builtin_amdgcn_s_sleep(int) {
    emulator::current->meet(emulator::current, emulator::Meeting::Sleep, nullptr, CALLER);
}

// The counter runs at 25 MHz.
UNCHECKED static unsigned long __builtin_amdgcn_s_memrealtime() {
    return emulator::current->nanoseconds() / 40;
}

// The address sanitizer's instrumentation calls these before each access. Its own runtime is not linked.
#define HOOK extern "C" __attribute__((used)) UNCHECKED
#define CHECK(kind, address, size, alignment)                                                           \
    emulator::current->access(emulator::current, emulator::Access::kind, emulator::Size(address), size, \
                              alignment, CALLER)
#define HOOKS(size)                                                                           \
    HOOK void __asan_load##size##_noabort(emulator::Size at) { CHECK(Read, at, size, size); } \
    HOOK void __asan_store##size##_noabort(emulator::Size at) { CHECK(Write, at, size, size); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

// Vectors of several 16-byte accesses, and small structs whose types promise less than their size.
HOOK void __asan_loadN_noabort(emulator::Size at, emulator::Size size) {
    CHECK(Read, at, size, size > 16 ? 16 : 1);
}

HOOK void __asan_storeN_noabort(emulator::Size at, emulator::Size size) {
    CHECK(Write, at, size, size > 16 ? 16 : 1);
}

HOOK void* __asan_memmove(void* to, const void* from, emulator::Size size) {
    CHECK(Read, from, size, 1);
    CHECK(Write, to, size, 1);
    return __builtin_memmove(to, from, size);
}

extern "C" __attribute__((used, alias("__asan_memmove"))) void* __asan_memcpy(void*, const void*,
                                                                              emulator::Size);

HOOK void* __asan_memset(void* to, int byte, emulator::Size size) {
    CHECK(Write, to, size, 1);
    return __builtin_memset(to, byte, size);
}

#undef UNCHECKED
#undef CONSTANT
#undef CALLER
#undef TRANSCENDENTAL
#undef ATOMIC
#undef HOOK
#undef CHECK
#undef HOOKS
