// Whether each JPEG's data holds all of its blocks, in valid codes.
//
// A GPU's JPEG engine stops where the data is cut or damaged, reports success, and leaves the rest
// of the picture as an earlier file had it. So the codes are counted first, without decoding them.
//
// Threads read a slice each, from a guessed state. A Huffman code soon falls into step after a
// wrong start, so few rounds pass until each slice starts where the one before it ends. It is plain
// C, so that the tests can compile it for the host.

#define SLICES 256
#define GUESS_BYTES 1024
#define NEVER 0x7fffffff
#define EACH(n, count) for (int n = threadIdx.x; n < (count); n += blockDim.x)

typedef unsigned char byte;

typedef struct {
    const byte* counts;  // in the file: of the codes of each length, and then their symbols
    int limits[16];  // 16 bits that are below the n-th begin with a code of at most n + 1 bits
    int offsets[16];  // from a code of n + 1 bits to its symbol
    byte symbols[256];
} Table;

typedef struct {
    const byte* data;
    int size, blocks, interval;  // the blocks between restarts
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

static __device__ void fill(Table* table) {
    int code = 0, symbols = 0;
    for (int n = 0; n < 16; n++, code *= 2) {
        table->offsets[n] = symbols - code;
        code += table->counts[n], symbols += table->counts[n];
        table->limits[n] = code << (15 - n);
    }
    for (int n = 0; n < symbols; n++) table->symbols[n] = table->counts[16 + n];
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
    scan->data = file + at, scan->size = size - at;
    scan->interval = units_between * scan->unit;
    return 1;
}

static __device__ void note_fault(Slice* slice) {
    if (slice->fault == NEVER) slice->fault = slice->blocks;
}

// False if the code has more bits than are left. It hardly branches, since threads move in step.
static __device__ int use_code(const Scan* scan, Slice* slice) {
    State* s = &slice->last;
    int is_first = !s->coefficient, bits = s->bits << (64 - s->count) >> 48, n = 0;
    const Table* table = &scan->tables[scan->tables_of[s->block][!is_first]];
    for (int step = 8; step; step /= 2) n += bits >= table->limits[n + step - 1] ? step : 0;
    int is_code = bits < table->limits[15];
    int symbol = table->symbols[((bits >> (15 - n)) + table->offsets[n]) & 255];
    int size = is_code ? symbol & 15 : 0, run = is_code ? symbol >> 4 : 0;
    if (n + 1 + size > s->count) return 0;
    s->count -= n + 1 + size;
    int ends = !is_first && !size && run != 15;
    s->coefficient = is_first ? 1 : ends ? 64 : s->coefficient + run + 1;
    if (!is_code || s->coefficient > 64 || size > 10 + is_first || (run && ends)) note_fault(slice);
    if (s->coefficient >= 64) {
        s->coefficient = 0, s->block = s->block + 1 == scan->unit ? 0 : s->block + 1;
        slice->blocks++;
    }
    return 1;
}

static __device__ void use_marker(const Scan* scan, Slice* slice, int marker) {
    State* s = &slice->last;
    while (s->count && use_code(scan, slice)) continue;  // padding is no code, or too short for one
    int done = slice->before + slice->blocks, every = scan->interval;
    int restarts =
        every && marker >> 3 == 0xd0 >> 3 && s->count < 8 && !s->block && !s->coefficient;
    if (restarts && slice->before >= 0)
        restarts = done % every == 0 && (done / every + 7) % 8 == marker % 8;
    slice->restarts += restarts;
    if (!restarts) note_fault(slice);  // as the file's end is, which must come after all blocks
    if (!restarts && !slice->ending) slice->ending = marker;
    s->count = s->block = s->coefficient = 0;
}

// Its `most` last bytes. `before` counts the blocks of earlier slices, or is negative.
static __device__ Slice read_slice(const Scan* scan, int n, State first, int before, int most) {
    Slice slice = {first, first, before, 0, 0, NEVER, 0};
    State* s = &slice.last;
    int length = (scan->size + SLICES - 1) / SLICES, at = n * length;
    int end = at + length < scan->size ? at + length : scan->size;
    if (end - at > most) at = end - most, slice.first.count = -1;
    for (int previous = at < end ? scan->data[at - 1] : 0; at < end || s->count >= 32;) {
        if (s->count < 32) {
            int value = scan->data[at++], is_escaped = previous == 0xff;
            previous = value;
            if (is_escaped && value && value != 0xff)
                use_marker(scan, &slice, value);
            else if (value != 0xff)
                s->bits = s->bits << 8 | (is_escaped ? 0xff : value), s->count += 8;
        }
        if (s->count >= 32) use_code(scan, &slice);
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
    EACH(n, 4)
        if (scan.tables[n].counts) fill(&scan.tables[n]);
    __syncthreads();

    State guess = {0, 0, 0, 0};
    EACH(n, SLICES) slices[n] = read_slice(&scan, n, guess, -1, GUESS_BYTES);
    for (int changed = 1; __syncthreads_or(changed);) {
        EACH(n, SLICES) starts[n] = n ? slices[n - 1].last : guess;
        __syncthreads();
        changed = 0;
        EACH(n, SLICES) {
            if (is_same(starts[n], slices[n].first)) continue;
            slices[n] = read_slice(&scan, n, starts[n], -1, NEVER), changed = 1;
        }
    }
    for (int n = 0, blocks = 0; !threadIdx.x && n < SLICES; blocks += slices[n++].blocks)
        slices[n].before = blocks;
    __syncthreads();
    EACH(n, scan.interval ? SLICES : 0)
        slices[n] = read_slice(&scan, n, starts[n], slices[n].before, NEVER);
    __syncthreads();
    if (!threadIdx.x) verdicts[blockIdx.x] = verdict(&scan, slices);
}
