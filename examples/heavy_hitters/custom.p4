// Counts the packets of each IPv4 source in a count-min sketch. A source that sends THRESHOLD of
// them is reported to the controller in a digest, and then starts again from 0.

const bit<32> THRESHOLD = 100;
const bit<32> WIDTH = 4096;

struct HeavyHitter {
    bit<32> source;
}

control Custom(in Headers hdr, inout Metadata meta) {
    register<bit<32>>(WIDTH) first_row;
    register<bit<32>>(WIDTH) second_row;

    apply {
        if (meta.flow.is_ipv4 == 1) {
            bit<32> source = meta.flow.ipv4.source;
            bit<32> first_cell;
            bit<32> second_cell;
            hash(first_cell, HashAlgorithm.crc16, 32w0, { source }, WIDTH);
            hash(second_cell, HashAlgorithm.crc32, 32w0, { source }, WIDTH);

            bit<32> first;
            bit<32> second;
            first_row.read(first, first_cell);
            second_row.read(second, second_cell);
            first = first + 1;
            second = second + 1;
            // Other sources may share one of the cells, so the smaller count is the better one.
            if (first >= THRESHOLD && second >= THRESHOLD) {
                digest<HeavyHitter>(1, { source });
                first = first - THRESHOLD;
                second = second - THRESHOLD;
            }
            first_row.write(first_cell, first);
            second_row.write(second_cell, second);
        }
    }
}
