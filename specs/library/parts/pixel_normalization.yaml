# The arithmetic that an image processor applies to pixels after resizing them.
spec: 1

params:
  do_resize:      {hf: preprocessor.do_resize, default: true, one_of: [true]}
  do_center_crop: {hf: preprocessor.do_center_crop, default: false, one_of: [false]}
  rescales:       {hf: preprocessor.do_rescale, default: true}
  rescale:        {hf: preprocessor.rescale_factor, default: 1 / 255}
  normalizes:     {hf: preprocessor.do_normalize, default: true}
  image_mean:     {hf: preprocessor.image_mean, default: 0.5}
  image_std:      {hf: preprocessor.image_std, default: 0.5}

blocks:
  normalize_pixels(pixels):
    scaled: pixels * rescale if rescales else pixels
    return: (scaled - image_mean) / image_std if normalizes else scaled
