// Whether each JPEG's data holds all of its blocks, in valid codes.
//
// A GPU's JPEG engine stops where the data is cut or damaged, reports success, and leaves the rest
// of the picture as an earlier file had it. So the codes are counted first, without decoding them.
//
// Threads read a slice each, from a guessed state. A Huffman code soon falls into step after a
// wrong start, so few rounds pass until each slice starts where the one before it ends. It is plain
// C, so that the tests can compile it for the host.

#define SLICES 256
#define QUICK_BITS 9
#define NEVER 0x7fffffff
#define EACH(n, count) for (int n = threadIdx.x; n < (count); n += blockDim.x)

typedef unsigned char byte;

typedef struct {
    const byte* counts;  // of the codes of each length, and then their symbols
    unsigned short quick[1 << QUICK_BITS];  // what `symbol_of` gives for the short codes
} Table;

typedef struct {
    int start, blocks, interval;  // where the codes begin; and how many blocks lie between restarts
    int unit;  // blocks in a unit of the image
    byte tables_of[6][2];  // for each of those: its first coefficient's, and the others'
    Table tables[4];
} Scan;

typedef struct {
    unsigned long long bits;  // read, and not yet used
    int count, block, coefficient;
} State;

typedef struct {
    State first, last;
    int before, blocks, restarts;
    int fault, ending;  // the blocks before its first fault; its first marker that is no restart
} Slice;

static __device__ int word(const byte* at) { return at[0] << 8 | at[1]; }

// The symbol that 16 bits begin with, and its code's length in the high byte. 0 if there is none.
static __device__ int symbol_of(const byte* counts, int bits, int longest) {
    for (int length = 1, code = 0, index = 16; length <= longest; length++) {
        int place = (bits >> (16 - length)) - code, count = counts[length - 1];
        if (place < count) return length << 8 | counts[index + place];
        code = (code + count) << 1, index += count;
    }
    return 0;
}

static __device__ int read_tables(Scan* scan, const byte* at, const byte* end) {
    while (at + 17 <= end && !(at[0] & 0xee)) {
        int symbols = 0, codes = 0;
        for (int length = 1; length <= 16; length++)
            symbols += at[length], codes = 2 * codes + at[length];
        if (symbols > 256 || codes >= 1 << 16 || at + 17 + symbols > end) return 0;
        for (int n = 0; n < symbols; n++)
            if (at[0] < 16 && at[17 + n] > 15) return 0;
        scan->tables[at[0] >> 3 | (at[0] & 1)].counts = at + 1;
        at += 17 + symbols;
    }
    return at == end;
}

// jpeg.py has checked the kinds of segments, and that the frame is plain.
static __device__ int read_header(Scan* scan, const byte* file, int size) {
    const byte *frame = 0, *body = 0;
    int at = 2, marker = 0, length = 0, units_between = 0, quantisers = 0;
    for (int n = 0; n < 4; n++) scan->tables[n].counts = 0;
    for (; marker != 0xda; at += 4 + length) {
        if (at + 4 > size) return 0;
        marker = file[at + 1], length = word(file + at + 2) - 2, body = file + at + 4;
        if (length < 0 || at + 4 + length > size) return 0;
        if (marker == 0xc0 && length > 8 && length == 6 + 3 * body[5]) frame = body;
        if (marker == 0xc4 && !read_tables(scan, body, body + length)) return 0;
        if (marker == 0xdd && length != 2) return 0;
        if (marker == 0xdd) units_between = word(body);
        for (int n = 0; marker == 0xdb && n < length; n += 65) {
            if (body[n] > 3 || n + 65 > length) return 0;
            quantisers |= 1 << body[n];
        }
    }
    if (!frame || length != 4 + 2 * frame[5] || word(body + length - 3) != 63 || body[length - 1])
        return 0;
    scan->unit = 0;
    for (int c = 0; c < frame[5]; c++) {
        const byte* component = frame + 6 + 3 * c;
        int chosen = body[2 + 2 * c], first = chosen >> 4, others = 2 + (chosen & 1);
        if (body[1 + 2 * c] != component[0] || chosen & 0xee) return 0;
        if (!scan->tables[first].counts || !scan->tables[others].counts) return 0;
        if (component[2] > 3 || !(quantisers >> component[2] & 1)) return 0;
        for (int n = (component[1] >> 4) * (component[1] & 15); n; n--, scan->unit++) {
            if (scan->unit == 6) return 0;
            scan->tables_of[scan->unit][0] = first, scan->tables_of[scan->unit][1] = others;
        }
    }
    int wide = 8 * (frame[7] >> 4), tall = 8 * (frame[7] & 15);
    if (!wide || !tall) return 0;
    scan->blocks =
        (word(frame + 3) + wide - 1) / wide * ((word(frame + 1) + tall - 1) / tall) * scan->unit;
    scan->start = at, scan->interval = units_between * scan->unit;
    return 1;
}

static __device__ void note_fault(Slice* slice) {
    if (slice->fault == NEVER) slice->fault = slice->blocks;
}

// Uses up codes while `least` bits are left. Before a marker, what is left may be padding.
static __device__ void use_codes(const Scan* scan, Slice* slice, int least) {
    State* s = &slice->last;
    while (s->count >= least) {
        const Table* table = &scan->tables[scan->tables_of[s->block][s->coefficient > 0]];
        int bits = s->bits << (64 - s->count) >> 48,
            symbol = table->quick[bits >> (16 - QUICK_BITS)];
        if (!symbol) symbol = symbol_of(table->counts, bits, 16);
        int size = symbol & 15, run = symbol >> 4 & 15, used = (symbol >> 8) + size;
        if (least == 1 && (!symbol || used > s->count)) return;
        s->count -= symbol ? used : 1;
        int is_first = !s->coefficient, ends = !is_first && !size && run != 15;
        s->coefficient = is_first ? 1 : ends ? 64 : s->coefficient + run + 1;
        if (!symbol || s->coefficient > 64 || size > 10 + is_first || (run && (is_first || ends)))
            note_fault(slice);
        if (s->coefficient < 64) continue;
        s->coefficient = 0, s->block = s->block + 1 == scan->unit ? 0 : s->block + 1;
        slice->blocks++;
    }
}

// `before` counts the blocks of earlier slices. While that is not known, it is negative.
static __device__ Slice
read_slice(const Scan* scan, const byte* file, int size, int n, State first, int before) {
    Slice slice = {first, first, before, 0, 0, NEVER, 0};
    State* s = &slice.last;
    int length = (size - scan->start + SLICES - 1) / SLICES, at = scan->start + n * length;
    int end = at + length < size ? at + length : size;
    for (int previous = at < end ? file[at - 1] : 0; at < end; at++) {
        int value = file[at], is_escaped = previous == 0xff, is_marker = is_escaped && value;
        previous = value;
        if (value == 0xff) continue;
        if (!is_marker) s->bits = s->bits << 8 | (is_escaped ? 0xff : value), s->count += 8;
        use_codes(scan, &slice, is_marker ? 1 : 32);
        if (!is_marker) continue;
        int done = before + slice.blocks, every = scan->interval;
        int restarts =
            every && value >> 3 == 0xd0 >> 3 && s->count < 8 && !s->block && !s->coefficient;
        if (restarts && before >= 0)
            restarts = done % every == 0 && (done / every + 7) % 8 == value % 8;
        if (restarts)
            slice.restarts++;
        else
            note_fault(&slice);  // as the file's end is, which must come after all blocks
        if (!restarts && !slice.ending) slice.ending = value;
        s->count = s->block = s->coefficient = 0;
    }
    s->bits &= (1ULL << s->count) - 1;
    return slice;
}

static __device__ int is_same(State a, State b) {
    return a.bits == b.bits && a.count == b.count && a.block == b.block &&
           a.coefficient == b.coefficient;
}

static __device__ int verdict(const Scan* scan, const Slice* slices) {
    int restarts = 0, valid = NEVER, ending = 0;
    for (const Slice* slice = slices; !ending && slice < slices + SLICES; slice++) {
        restarts += slice->restarts, ending = slice->ending;
        if (valid == NEVER && slice->fault != NEVER) valid = slice->before + slice->fault;
    }
    int wanted = scan->interval ? (scan->blocks - 1) / scan->interval : 0;
    return ending == 0xd9 && valid >= scan->blocks && restarts == wanted;
}

// A block of threads for each file. `files` has each one's address and size.
extern "C" __global__ void complete(const long long* files, byte* verdicts) {
    __shared__ Scan scan;
    __shared__ Slice slices[SLICES];
    __shared__ State starts[SLICES];
    const byte* file = (const byte*)files[2 * blockIdx.x];
    int size = files[2 * blockIdx.x + 1];
    if (!threadIdx.x) verdicts[blockIdx.x] = 0;
    if (!__syncthreads_or(!threadIdx.x && read_header(&scan, file, size))) return;
    EACH(n, 4 << QUICK_BITS) {
        Table* table = &scan.tables[n >> QUICK_BITS];
        int code = n % (1 << QUICK_BITS), bits = code << (16 - QUICK_BITS);
        if (table->counts) table->quick[code] = symbol_of(table->counts, bits, QUICK_BITS);
    }
    __syncthreads();

    State guess = {0, 0, 0, 0};
    EACH(n, SLICES) slices[n] = read_slice(&scan, file, size, n, guess, -1);
    for (int changed = 1; __syncthreads_or(changed);) {
        EACH(n, SLICES) starts[n] = n ? slices[n - 1].last : guess;
        __syncthreads();
        changed = 0;
        EACH(n, SLICES) {
            if (is_same(starts[n], slices[n].first)) continue;
            slices[n] = read_slice(&scan, file, size, n, starts[n], -1), changed = 1;
        }
    }
    for (int n = 0, blocks = 0; !threadIdx.x && n < SLICES; blocks += slices[n++].blocks)
        slices[n].before = blocks;
    __syncthreads();
    EACH(n, scan.interval ? SLICES : 0)
        slices[n] = read_slice(&scan, file, size, n, starts[n], slices[n].before);
    __syncthreads();
    if (!threadIdx.x) verdicts[blockIdx.x] = verdict(&scan, slices);
}
