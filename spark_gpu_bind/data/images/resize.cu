// Turns, resizes, crops and scales a batch of images of any sizes, in one launch.
// A thread makes one pixel, with Pillow's filters and its rounding between the two axes.
// It is plain C, so that the tests can compile it for the host.

typedef struct {
    const unsigned char* pixels;  // RGB, with the channels last
    long long pitch, unused;
    long long height, width, orientation;  // jpeg.Header
    long long to_height, to_width, top, left;  // spec.Framing
} Plan;

// The source pixels that one place on an axis takes.
typedef struct {
    int first, count;
    float start, step;  // in the filter's own units
} Taps;

static __device__ Taps taps_for(int place, int size, int resized, int cubic) {
    double scale = (double)size / resized, spread = scale > 1 ? scale : 1;
    double centre = (place + 0.5) * scale, reach = spread * (cubic ? 2 : 1);
    int first = (int)(centre - reach + 0.5), end = (int)(centre + reach + 0.5);
    first = first < 0 ? 0 : first;
    end = end > size ? size : end;
    Taps taps = {first, end - first, (float)((first + 0.5 - centre) / spread), (float)(1 / spread)};
    return taps;
}

static __device__ float weight(Taps taps, int tap, int cubic) {
    float x = fabsf(taps.start + tap * taps.step);
    if (!cubic) return fmaxf(1 - x, 0);
    if (x < 1) return (1.5f * x - 2.5f) * x * x + 1;
    return x < 2 ? ((2.5f - 0.5f * x) * x - 4) * x + 2 : 0;
}

static __device__ float total(Taps taps, int cubic) {
    float sum = 0;
    for (int tap = 0; tap < taps.count; tap++) sum += weight(taps, tap, cubic);
    return sum;
}

static __device__ float as_byte(float value) { return fminf(fmaxf(floorf(value + 0.5f), 0), 255); }

// `batch` is float if there are `levels`, and else bytes.
extern "C" __global__ void resize(
    const Plan* plans, int height, int width, int cubic, const float* levels, void* batch
) {
    int image = blockIdx.y, place = blockIdx.x * blockDim.x + threadIdx.x;
    if (place >= height * width) return;
    Plan plan = plans[image];
    const unsigned char* origin = plan.pixels;
    long long right = 3 * (plan.width - 1), bottom = plan.pitch * (plan.height - 1);

    int turn = plan.orientation, across = 3, down = plan.pitch;
    if (turn == 2 || turn == 3 || turn == 7 || turn == 8) origin += right, across = -across;
    if (turn == 3 || turn == 4 || turn == 6 || turn == 7) origin += bottom, down = -down;
    int sideways = turn > 4;
    int x_step = sideways ? down : across, y_step = sideways ? across : down;
    int columns = sideways ? plan.height : plan.width, rows = sideways ? plan.width : plan.height;
    Taps xs = taps_for(plan.left + place % width, columns, plan.to_width, cubic);
    Taps ys = taps_for(plan.top + place / width, rows, plan.to_height, cubic);

    float x_share = 1 / total(xs, cubic), y_share = 1 / total(ys, cubic), sums[3] = {0, 0, 0};
    for (int y = 0; y < ys.count; y++) {
        const unsigned char* at = origin + (ys.first + y) * y_step + xs.first * x_step;
        float row[3] = {0, 0, 0};
        for (int x = 0; x < xs.count; x++, at += x_step) {
            float share = weight(xs, x, cubic);
            for (int c = 0; c < 3; c++) row[c] += share * at[c];
        }
        float share = weight(ys, y, cubic);
        for (int c = 0; c < 3; c++) sums[c] += share * as_byte(row[c] * x_share);
    }
    for (int c = 0; c < 3; c++) {
        int value = (int)as_byte(sums[c] * y_share);
        long long to = (3LL * image + c) * height * width + place;
        if (levels)
            ((float*)batch)[to] = levels[256 * c + value];
        else
            ((unsigned char*)batch)[to] = value;
    }
}
