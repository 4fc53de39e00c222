mod palettes;
mod quantized_files;
